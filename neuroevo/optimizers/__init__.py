"""Black-box optimizers over vectors: `ask` returns a population, and `tell` takes its losses."""
