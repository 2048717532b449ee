"""The kinds of layer that chain encodings are made of.

Each kind is a subclass of `base.Layer` with an entry under "layer" in the registry. `planning` infers the shapes and
costs of a genome's layers without torch, and `blocks` builds the torch module from the result.
"""
