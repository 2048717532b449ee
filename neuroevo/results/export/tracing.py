"""Log suppression and error handling for calls of torch's exporters."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from neuroevo.core.errors import InputError


@contextmanager
def wrap_torch_export(model_id: int | str) -> Iterator[None]:
    """Disable gradients and the exporters' warnings about torch internals, and raise any failure as InputError."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"Torch cannot export model {model_id}: {cause}") from error
    finally:
        logging.disable(previous_level)
