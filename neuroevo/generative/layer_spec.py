"""Layer dimensions and cost estimates that a generator's encoding and its torch modules share."""

from typing import NamedTuple


class GeneratorLayerSpec(NamedTuple):
    """The dimensions of one dense or convolutional layer of a generator."""

    input_width: int
    output_width: int
    kernel_size: int = 0  #: 0 for a dense layer, 3 for a convolution, 4 for a transposed convolution of stride 2.
    input_size: tuple[int, ...] = ()  #: The height and width of a convolution's input.


def estimate_em_cost(column_count: int) -> int:
    """Return the relative cost of one EM step for one row and one Gaussian component."""
    return column_count**2 + 50
