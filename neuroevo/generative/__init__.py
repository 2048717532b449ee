"""Generators that evolve against a discriminator. Only `islands` and `genomes` run on the driver, without torch."""
