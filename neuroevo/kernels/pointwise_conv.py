"""A workaround for oneDNN, whose AVX2 gradient of a strided 1x1 convolution writes out of bounds.

It happens for channels-last input with few channels, and corrupts the heap.
"""

from torch import Tensor, nn
from torch.nn import functional


class _SubsampledConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        subsampled = input[..., :: self.stride[0], :: self.stride[1]]
        return functional.conv2d(subsampled, self.weight, self.bias, groups=self.groups)


def subsample_pointwise_convolutions(module: nn.Module) -> nn.Module:
    """Make each strided 1x1 convolution subsample its input first, in place. Outputs and weight names stay the same."""
    for layer in module.modules():
        is_pointwise = type(layer) is nn.Conv2d and layer.kernel_size == (1, 1) and layer.padding == (0, 0)
        if is_pointwise and layer.stride != (1, 1):
            layer.__class__ = _SubsampledConv2d
    return module
