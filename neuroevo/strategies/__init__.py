"""Search strategies: algorithms that propose genomes and learn from their results."""
