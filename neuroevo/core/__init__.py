"""Records, interfaces, objectives, genetic operators and the registry, which every other package may import."""
