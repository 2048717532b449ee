"""Forward passes and losses for a whole population of weight vectors."""
