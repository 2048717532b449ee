"""NSGA-Net (Lu et al. 2019): multi-objective search over the connections within a CNN's phases."""
