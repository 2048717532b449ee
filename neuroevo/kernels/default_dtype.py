"""Keeps neuroevo's networks in float32, whatever the caller has passed to `torch.set_default_dtype`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_default_dtype(dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Set torch's default dtype inside the context, and restore the previous one on exit."""
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)
