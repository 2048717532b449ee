"""Readers of tables, arrays and images."""
