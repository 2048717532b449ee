"""Liquid state machines whose layout is searched (Tian et al. 2020)."""
