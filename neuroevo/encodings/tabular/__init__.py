"""The tabular encoding: MLPs with genes for how each column of a table is encoded, and ensembles of them."""
