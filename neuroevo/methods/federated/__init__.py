"""Federated learning of sparse networks, which trades error against upload size (Zhu & Jin 2020)."""
