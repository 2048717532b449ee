"""A Triton kernel that runs a population of small MLPs without writing a hidden activation to memory.

One program takes one tile of rows and one member, or one antithetic pair. Layer widths are padded to powers of two with
zero weights. Products use three TF32 passes, which gives float32 accuracy on tensor cores. A first layer with more than
64 inputs dominates the time, so it uses one pass, whose relative error is about 1e-3.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuroevo.kernels.scoring.population import AntitheticPopulation, Population

_MAX_NARROW_INPUT_WIDTH = 64
_NARROW_LAUNCH = {"tile_row_count": 128, "precision": "tf32x3"}
_WIDE_LAUNCH = {"tile_row_count": 256, "precision": "tf32", "num_warps": 8, "num_stages": 3}
_WIDE_TILE_FEATURE_COUNT = 32
_MIN_PADDED_WIDTH = 16  # The smallest side that `tl.dot` takes.
_ACTIVATIONS = ("identity", "relu", "tanh", "sigmoid", "silu", "leaky_relu", "gelu_tanh", "gelu")


@triton.jit
def _apply_activation(z: tl.tensor, code: tl.constexpr) -> tl.tensor:
    """`code` is an index in _ACTIVATIONS. NaN propagates, so that a diverged member ranks last."""
    if code == 1:
        z = tl.where(z < 0, 0.0, z)
    elif code == 2:
        z = 2 * tl.sigmoid(2 * z) - 1
    elif code == 3:
        z = tl.sigmoid(z)
    elif code == 4:
        z = z * tl.sigmoid(z)
    elif code == 5:
        z = tl.where(z < 0, 0.01 * z, z)
    elif code == 6:
        z = z * tl.sigmoid(1.5957691216057308 * (z + 0.044715 * z * z * z))
    elif code == 7:
        z = 0.5 * z * (1 + tl.erf(0.7071067811865476 * z))
    return z


@triton.jit
def _apply_first_layer(
    x: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    row_count: tl.tensor,
    input_width: tl.constexpr,
    width: tl.constexpr,
    tile_feature_count: tl.constexpr,
    padded_width: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    unit = tl.arange(0, padded_width)[None, :]
    values = tl.zeros((row.shape[0], padded_width), tl.float32)
    for start in range(0, input_width, tile_feature_count):
        feature = start + tl.arange(0, tile_feature_count)
        inputs = tl.load(
            x + row * input_width + feature[None, :], (row < row_count) & (feature[None, :] < input_width), 0.0
        )
        matrix = tl.load(
            weights + unit * input_width + feature[:, None], (feature[:, None] < input_width) & (unit < width), 0.0
        )
        values = tl.dot(inputs, matrix, values, input_precision=precision)
    return values + tl.load(weights + width * input_width + unit, unit < width, 0.0)


@triton.jit
def _load_weights(
    member: tl.tensor, center: tl.tensor, scale: tl.tensor, offset: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """With a `center`, `member` is a perturbation of it."""
    weights = tl.load(member + offset, mask, 0.0)
    if center is not None:
        weights = tl.load(center + offset, mask, 0.0) + scale * weights
    return weights


@triton.jit
def _apply_layer(
    inputs: tl.tensor,
    member: tl.tensor,
    center: tl.tensor,
    scale: tl.tensor,
    start: tl.tensor,
    input_width: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> tl.tensor:
    feature, unit = tl.arange(0, inputs.shape[1])[:, None], tl.arange(0, padded_width)[None, :]
    matrix_mask = (feature < input_width) & (unit < width)
    matrix = _load_weights(member, center, scale, start + unit * input_width + feature, matrix_mask)
    bias = _load_weights(member, center, scale, start + width * input_width + unit, unit < width)
    if padded_width == 1:
        return tl.sum(inputs * tl.trans(matrix), 1, keep_dims=True) + bias
    else:  # noqa: RET505  Triton compiles only the branch that a constant selects.
        return tl.dot(inputs, matrix, input_precision="tf32x3") + bias


@triton.jit
def _run_population(
    members: tl.tensor,
    member_stride: tl.tensor,
    center: tl.tensor,
    center_pre_activations: tl.tensor,
    scale: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    results: tl.tensor,
    row_count: tl.tensor,
    widths: tl.constexpr,
    padded_widths: tl.constexpr,
    codes: tl.constexpr,
    layer_count: tl.constexpr,
    sign_count: tl.constexpr,
    tile_row_count: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    tile_count = tl.cdiv(row_count, tile_row_count)
    program = tl.program_id(0).to(tl.int64)
    member_index, tile = program // tile_count, program % tile_count
    member = members + member_index * member_stride
    row = (tile * tile_row_count + tl.arange(0, tile_row_count))[:, None]
    first_values = _apply_first_layer(
        x, member, row, row_count, widths[0], widths[1], padded_widths[0], padded_widths[1], precision
    )
    for sign in tl.static_range(sign_count):
        values, signed_scale = first_values, scale * (1 - 2 * sign)
        if center is not None:  # The first layer is linear, so a pair shares one product.
            first_unit = tl.arange(0, padded_widths[1])[None, :]
            center_mask = (row < row_count) & (first_unit < widths[1])
            values = (
                tl.load(center_pre_activations + row * widths[1] + first_unit, center_mask, 0.0) + signed_scale * values
            )
        values = _apply_activation(values, codes[0])
        start = (widths[0] + 1) * widths[1]
        for layer in tl.static_range(1, layer_count):
            values = _apply_layer(
                values, member, center, signed_scale, start, widths[layer], widths[layer + 1], padded_widths[layer + 1]
            )
            values = _apply_activation(values, codes[layer])
            start += (widths[layer] + 1) * widths[layer + 1]
        unit, individual = tl.arange(0, padded_widths[layer_count])[None, :], sign_count * member_index + sign
        offset, is_valid = row * widths[layer_count] + unit, (row < row_count) & (unit < widths[layer_count])
        if y is not None:
            residuals = tl.where(is_valid, values - tl.load(y + offset, is_valid, 0.0), 0.0)
            loss = tl.sum(residuals * residuals) / row_count / widths[layer_count]
            tl.store(results + individual * tile_count + tile, loss)
        else:
            tl.store(results + individual * row_count * widths[layer_count] + offset, values, is_valid)


def run_population(
    population: Population, widths: Sequence[int], activations: Sequence[str], x: Tensor, y: Tensor | None = None
) -> Tensor:
    """Return each individual's mean squared error against `y`, or without `y` its outputs as (individual, row, unit).

    An `AntitheticPopulation` must have full rank. Loads are fastest if the rows of its matrix are aligned to 64 bytes.
    """
    is_wide = widths[0] > _MAX_NARROW_INPUT_WIDTH
    launch = _WIDE_LAUNCH if is_wide else _NARROW_LAUNCH
    tile_count = triton.cdiv(len(x), launch["tile_row_count"])
    results = x.new_empty((len(population), len(x), widths[-1]) if y is None else (len(population), tile_count))
    padded_widths = [max(_MIN_PADDED_WIDTH, triton.next_power_of_2(width)) for width in widths]
    padded_widths[0] = _WIDE_TILE_FEATURE_COUNT if is_wide else padded_widths[0]
    padded_widths[-1] = 1 if widths[-1] == 1 and len(widths) > 2 else padded_widths[-1]
    if isinstance(population, AntitheticPopulation):
        members, center, scale = population.noise, population.center, population.scale
        matrix, bias = center[: (widths[0] + 1) * widths[1]].split([widths[0] * widths[1], widths[1]])
        center_pre_activations = torch.addmm(bias, x, matrix.view(widths[1], widths[0]).T)
    else:
        members, center, scale, center_pre_activations = population, None, 0.0, None
    members = members if members.stride(1) == 1 else members.contiguous()
    codes = tuple(map(_ACTIVATIONS.index, activations))
    weights = (members, members.stride(0), center, center_pre_activations, scale)
    tensors = (x.contiguous(), None if y is None else y.contiguous(), results)
    constants = (tuple(widths), tuple(padded_widths), codes, len(codes), len(population) // len(members))
    _run_population[(len(members) * tile_count,)](*weights, *tensors, len(x), *constants, **launch)
    return results if y is None else torch.sum(results, 1)
