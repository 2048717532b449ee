"""Local optimizers: gradient-based methods over the flat weights of any module."""
