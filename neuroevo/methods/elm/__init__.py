"""Extreme learning machines (ELM): a random hidden layer and a least-squares readout."""
