"""Read access to a run: its Pareto front, trials, models, reports and exports."""
