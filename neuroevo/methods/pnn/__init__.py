"""Probabilistic neural networks (PNN; Specht 1990): kernel estimates from stored training rows."""
