"""Turns a pipeline's configuration into a run: validation, stage construction, launch, resume and progress."""
