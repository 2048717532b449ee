"""A numba kernel that scores a whole population of MLPs on the CPU.

Examples are processed in tiles of `TILE_SIZE`, stored in (unit, example) order, so that a tile passes through all
layers while it is in the L1 cache.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from neuroevo.kernels.jit import compile_kernel

type _Floats = NDArray[np.float32]
type _Integers = NDArray[np.int64]

# The accumulators of _UNITS_PER_BLOCK units for one tile stay in registers: 16 of AVX-512's 32, or 12 of AVX2's 16.
_LANE_COUNT, _VECTORS_PER_TILE = (16, 4) if binding.get_host_cpu_features().get("avx512f") else (8, 3)
_UNITS_PER_BLOCK = 4
TILE_SIZE = _LANE_COUNT * _VECTORS_PER_TILE
ACTIVATION_CODES = {
    name: code for code, name in enumerate(("identity", "relu", "tanh", "sigmoid", "silu", "leaky_relu", "gelu_tanh"))
}
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


def _create_dense_intrinsic(unit_count: int) -> Any:
    """Return a numba intrinsic that writes the pre-activations of `unit_count` consecutive units for one tile.

    Its arguments are (weights, matrix_offset, bias_offset, input_width, source, target, first_unit). It emits vector
    instructions explicitly, because LLVM would neither keep a loop's accumulators in registers nor use the widest ones.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        weights, source, target = (
            context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in (0, 4, 5)
        )
        _, matrix_offset, bias_offset, input_width, _, _, first_unit = arguments
        index_type, vector_type = matrix_offset.type, ir.VectorType(ir.FloatType(), _LANE_COUNT)
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector_type, [vector_type] * 3), f"llvm.fmuladd.v{_LANE_COUNT}f32"
        )

        def broadcast_weight(offset: ir.Value) -> ir.Value:
            scalar = builder.load(builder.gep(weights, [offset]))
            vector = builder.insert_element(vector_type(None), scalar, index_type(0))
            return builder.shuffle_vector(vector, vector_type(None), ir.VectorType(ir.IntType(32), _LANE_COUNT)(None))

        def get_vector_pointers(tile: ir.Value, unit: ir.Value) -> list[ir.Value]:
            start = builder.gep(tile, [builder.mul(unit, index_type(TILE_SIZE))])
            first_vector = builder.bitcast(start, vector_type.as_pointer())
            return [builder.gep(first_vector, [index_type(i)]) for i in range(_VECTORS_PER_TILE)]

        biases = [broadcast_weight(builder.add(bias_offset, index_type(unit))) for unit in range(unit_count)]
        accumulators = [[cgutils.alloca_once_value(builder, bias) for _ in range(_VECTORS_PER_TILE)] for bias in biases]
        with cgutils.for_range(builder, input_width) as loop:
            values = [builder.load(pointer, align=4) for pointer in get_vector_pointers(source, loop.index)]
            for unit in range(unit_count):
                row_offset = builder.add(matrix_offset, builder.mul(input_width, index_type(unit)))
                weight = broadcast_weight(builder.add(row_offset, loop.index))
                for accumulator, value in zip(accumulators[unit], values, strict=True):
                    builder.store(builder.call(multiply_add, [weight, value, builder.load(accumulator)]), accumulator)
        for unit in range(unit_count):
            pointers = get_vector_pointers(target, builder.add(first_unit, index_type(unit)))
            for accumulator, pointer in zip(accumulators[unit], pointers, strict=True):
                builder.store(builder.load(accumulator), pointer, align=4)

    def resolve_signature(
        _: object,
        weights: numba.types.Type,
        matrix_offset: numba.types.Type,
        bias_offset: numba.types.Type,
        input_width: numba.types.Type,
        source: numba.types.Type,
        target: numba.types.Type,
        first_unit: numba.types.Type,
    ) -> tuple[object, object]:
        return numba.void(weights, numba.intp, numba.intp, numba.intp, source, target, numba.intp), generate_code

    return intrinsic(resolve_signature)


_compute_unit_block, _compute_single_unit = _create_dense_intrinsic(_UNITS_PER_BLOCK), _create_dense_intrinsic(1)


@compile_kernel
def _apply_dense(weights: _Floats, offset: int, input_width: int, width: int, source: _Floats, target: _Floats) -> None:
    """Apply the dense layer whose matrix starts at `weights[offset]` to the tile `source`, writing to `target`."""
    bias_offset, blocked_width = offset + input_width * width, width - width % _UNITS_PER_BLOCK
    for unit in range(0, blocked_width, _UNITS_PER_BLOCK):
        _compute_unit_block(weights, offset + unit * input_width, bias_offset + unit, input_width, source, target, unit)
    for unit in range(blocked_width, width):
        _compute_single_unit(
            weights, offset + unit * input_width, bias_offset + unit, input_width, source, target, unit
        )


@compile_kernel
def _approximate_tanh(x: np.float32) -> np.float32:
    """Return tanh(x) within 4e-7. Unlike libm's tanh, it vectorizes.

    It evaluates Lambert's continued fraction for tanh(x / 4), then applies the double-angle formula twice.
    """
    bound = np.float32(9)
    u = (bound if x > bound else -bound if x < -bound else x) * np.float32(0.25)
    square = u * u
    p = u * (_ONE + square * (np.float32(1 / 9) + square * np.float32(1 / 945)))  # tanh(u) is p / q.
    q = _ONE + square * (np.float32(4 / 9) + square * np.float32(1 / 63))
    p, q = (p + p) * q, p * p + q * q
    return (p + p) * q / (p * p + q * q)


@compile_kernel
def _apply_activation(code: int, values: _Floats, count: int) -> None:
    """Apply an activation to the first `count` values in place. `code` is a value of `ACTIVATION_CODES`."""
    if code == 1:
        for i in range(count):
            values[i] = _ZERO if values[i] < 0 else values[i]
    elif code == 2:
        for i in range(count):
            values[i] = _approximate_tanh(values[i])
    elif code == 3:
        for i in range(count):
            values[i] = _HALF + _HALF * _approximate_tanh(_HALF * values[i])
    elif code == 4:
        for i in range(count):
            values[i] *= _HALF + _HALF * _approximate_tanh(_HALF * values[i])
    elif code == 5:
        for i in range(count):
            values[i] *= np.float32(0.01) if values[i] < 0 else _ONE
    elif code == 6:
        for i in range(count):
            x = values[i]
            u = np.float32(0.7978845608) * (x + np.float32(0.044715) * x * x * x)
            values[i] *= _HALF + _HALF * _approximate_tanh(u)


@compile_kernel
def apply_first_layer(weights: _Floats, widths: _Integers, x: _Floats, out: _Floats) -> None:
    """Write the first layer's pre-activations for each tile of `x` to the same row of `out`."""
    for tile in range(len(x)):
        _apply_dense(weights, 0, widths[0], widths[1], x[tile], out[tile])


@compile_kernel
def run_population(
    vectors: _Floats,
    out: _Floats,
    scratch: _Floats,
    center: _Floats,
    scale: np.float32,
    center_pre_activations: _Floats,
    widths: _Integers,
    activation_codes: _Integers,
    x: _Floats,
    y: _Floats,
    row_count: int,
    is_cross_entropy: bool,
) -> None:
    """Write each individual's mean loss to out[individual, 0, 0], or if `y` is empty, its outputs to out[individual].

    `x` and `y` have one row per tile. The loss is the cross-entropy if `is_cross_entropy`, else the squared error.
    `scratch` is six rows of temporary storage.

    If `center` is empty, each row of `vectors` is an individual. Otherwise it is the perturbation of an antithetic
    pair, and the two share one matrix product in the first layer: their pre-activations are `center_pre_activations`
    plus and minus `scale` times that product.
    """
    sign_count, tail_start = 2 if len(center) else 1, widths[1] * (widths[0] + 1)
    buffer_a, buffer_b, perturbation_product = scratch[0], scratch[1], scratch[2]
    outputs = buffer_a if len(activation_codes) % 2 else buffer_b
    for index in range(len(vectors)):
        vector, plus_weights, minus_weights = vectors[index], scratch[3], scratch[4]
        if sign_count == 2:
            _add_scaled(center[tail_start:], vector[tail_start:], scale, plus_weights)
            _add_scaled(center[tail_start:], vector[tail_start:], -scale, minus_weights)
        else:
            plus_weights = vector[tail_start:]
        plus_loss = minus_loss = 0.0
        for tile in range(len(x)):
            _apply_dense(
                vector, 0, widths[0], widths[1], x[tile], perturbation_product if sign_count == 2 else buffer_a
            )
            for is_minus in range(sign_count):
                if sign_count == 2:
                    signed_scale = -scale if is_minus else scale
                    _add_scaled(center_pre_activations[tile], perturbation_product, signed_scale, buffer_a)
                tail_weights = minus_weights if is_minus else plus_weights
                _apply_tail_layers(tail_weights, widths, activation_codes, buffer_a, buffer_b)
                if len(y):
                    remaining_row_count = row_count - tile * TILE_SIZE
                    if is_cross_entropy:
                        loss = _sum_cross_entropy(outputs, y[tile], widths[-1], remaining_row_count, scratch[5])
                    else:
                        loss = _sum_squared_error(outputs, y[tile], remaining_row_count) / widths[-1]
                    plus_loss += 0 if is_minus else loss
                    minus_loss += loss if is_minus else 0
                else:
                    for i in range(out.shape[2]):
                        out[sign_count * index + is_minus, tile, i] = outputs[i]
        for is_minus in range(sign_count if len(y) else 0):
            out[sign_count * index + is_minus, 0, 0] = (minus_loss if is_minus else plus_loss) / row_count


@compile_kernel
def _apply_tail_layers(weights: _Floats, widths: _Integers, codes: _Integers, source: _Floats, target: _Floats) -> None:
    """Finish the forward pass from the first layer's pre-activations in `source`. Each layer swaps the two buffers."""
    offset = 0
    _apply_activation(codes[0], source, widths[1] * TILE_SIZE)
    for layer in range(1, len(codes)):
        _apply_dense(weights, offset, widths[layer], widths[layer + 1], source, target)
        _apply_activation(codes[layer], target, widths[layer + 1] * TILE_SIZE)
        source, target, offset = target, source, offset + widths[layer + 1] * (widths[layer] + 1)


@compile_kernel
def _add_scaled(base: _Floats, addend: _Floats, scale: np.float32, out: _Floats) -> None:
    for i in range(len(base)):
        out[i] = base[i] + scale * addend[i]


@compile_kernel
def _sum_squared_error(outputs: _Floats, targets: _Floats, row_count: int) -> np.float32:
    """Return the sum of squared residuals over the first `row_count` examples of a tile."""
    total, is_padded = _ZERO, row_count < TILE_SIZE
    for i in range(len(targets)):
        residual = _ZERO if is_padded and i % TILE_SIZE >= row_count else outputs[i] - targets[i]
        total += residual * residual
    return total


@compile_kernel
def _sum_cross_entropy(outputs: _Floats, labels: _Floats, class_count: int, row_count: int, scratch: _Floats) -> float:
    """Return the sum of the cross-entropy over the first `row_count` examples of a tile."""
    max_logits, exp_sums = scratch[:TILE_SIZE], scratch[TILE_SIZE : 2 * TILE_SIZE]
    for i in range(TILE_SIZE):
        max_logits[i], exp_sums[i] = outputs[i], 0
    for unit in range(1, class_count):
        logits = outputs[unit * TILE_SIZE :]
        for i in range(TILE_SIZE):
            max_logits[i] = logits[i] if logits[i] > max_logits[i] else max_logits[i]
    for unit in range(class_count):
        logits = outputs[unit * TILE_SIZE :]
        for i in range(TILE_SIZE):
            exp_sums[i] += _approximate_exp(logits[i] - max_logits[i])
    total, product = 0.0, 1.0
    for i in range(min(TILE_SIZE, row_count)):
        total += max_logits[i] - outputs[int(labels[i]) * TILE_SIZE + i]
        product *= exp_sums[i]
        if product > 1e200:  # Logarithms are slow, so take one only when the running product nears overflow.
            total, product = total + np.log(product), 1.0
    return total + np.log(product)


@compile_kernel
def _approximate_exp(x: np.float32) -> np.float32:
    """Return exp(x) within 3e-7 for x <= 0, as the fourth power of a Pade approximant of exp(x / 4)."""
    u = (np.float32(-17) if x < -17 else x) * np.float32(0.25)
    square = u * u
    even = _ONE + square * (np.float32(1 / 9) + square * np.float32(1 / 1008))
    odd = u * (_HALF + square * (np.float32(1 / 72) + square * np.float32(1 / 30240)))
    root = (even + odd) / (even - odd)
    return (root * root) * (root * root)
