"""Gradient computation and parameter updates for gradient-based training."""
