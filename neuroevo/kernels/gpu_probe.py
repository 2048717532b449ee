"""Checks that CUDA can run a kernel. As a script, it exits with the cause of a failure."""

import sys


def find_gpu_fault(device: str = "cuda") -> str | None:
    """Return why torch cannot use `device` (an old driver, no kernel for its architecture), or None."""
    import torch

    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises AssertionError.
        return str(error).splitlines()[0]
    return None


if __name__ == "__main__":
    sys.exit(find_gpu_fault())
