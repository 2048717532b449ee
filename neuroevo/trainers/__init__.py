"""Trainers: methods that take a network, a task and a budget, and return trained weights."""
