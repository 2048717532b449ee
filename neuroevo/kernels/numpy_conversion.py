"""Conversion of tensors to the arrays that compiled CPU kernels take."""

import numpy as np
from torch import Tensor


def to_float32_array(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as a contiguous float32 array, sharing its memory where possible."""
    return tensor.detach().float().contiguous().cpu().numpy()
