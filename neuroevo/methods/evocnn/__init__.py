"""EvoCNN (Sun, Xue, Zhang & Yen 2020): a genetic algorithm over variable-length CNNs."""
