"""Pipeline stages: they decide which jobs to run next and for how long, and import neither torch nor Dask."""
