"""Strided 1x1 convolutions, whose gradient in oneDNN corrupts the heap on AVX2 processors."""

import copy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from neuroevo.kernels.pointwise_conv import subsample_pointwise_convolutions


@pytest.mark.parametrize(("channel_count", "stride"), [(1, 2), (3, 2), (5, (1, 3))])
def test_subsampled_convolution_matches_float64_gradients(channel_count, stride):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(channel_count, 10, 1, stride), torch.randn(62, 10, 10, channel_count).permute(0, 3, 1, 2)
    reference = copy.deepcopy(layer).double()
    reference(x.double()).square().mean().backward()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        subsample_pointwise_convolutions(layer)(x).square().mean().backward()
    torch.testing.assert_close(layer.weight.grad, reference.weight.grad.float())
    [backward] = [event for event in profiler.events() if event.name == "aten::convolution_backward"]
    assert backward.concrete_inputs[4] == [1, 1]  # The stride.
