"""Spiking neural networks with time-to-first-spike coding (Jin et al. 2007)."""
