"""Kalman filters as trainers."""
