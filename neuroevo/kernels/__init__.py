"""Numerical kernels: the tensor operations that dominate training and scoring time."""
