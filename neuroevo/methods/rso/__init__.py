"""Random search optimization (RSO; Tripathi & Singh 2020): gradient-free training, one weight at a time."""
