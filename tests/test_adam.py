"""The shared Adam update against torch.optim.Adam."""

import pytest
import torch

from neuroevo.kernels.adam import Adam


@pytest.mark.parametrize("uses_lerp", [False, True])
@pytest.mark.parametrize("convert_scalar", [float, lambda value: torch.tensor(value, dtype=torch.float64)])
def test_steps_match_torch_with_float_or_tensor_scalars(uses_lerp, convert_scalar):
    gradients = torch.randn(20, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected, weights, first_moment, second_moment, direction = (torch.zeros_like(gradients[0]) for _ in range(5))
    reference, adam = torch.optim.Adam([expected], 0.01, (0.8, 0.95), 1e-3), Adam(0.2, 0.05, uses_lerp)
    for step, gradient in enumerate(gradients, 1):
        expected.grad = gradient
        reference.step()
        first_bias, root_bias = adam.compute_bias_corrections(step)
        epsilon, step_size = convert_scalar(1e-3 * root_bias), convert_scalar(-0.01 * root_bias / first_bias)
        adam.update_moments(first_moment, second_moment, gradient)
        adam.compute_direction(first_moment, second_moment, epsilon, out=direction)
        torch.testing.assert_close(weights + step_size * direction, expected, atol=1e-14, rtol=0)
        adam.apply_step(weights, first_moment, second_moment, epsilon, step_size)
        torch.testing.assert_close(weights, expected, atol=1e-14, rtol=0)
