"""NEAT and HyperNEAT."""
