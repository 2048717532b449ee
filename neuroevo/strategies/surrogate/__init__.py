"""Surrogate-assisted NSGA-II: the strategy, its regression model and its acquisition function."""
