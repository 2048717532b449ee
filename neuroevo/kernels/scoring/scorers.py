"""Scorers, which compute the loss of every individual in a population on the same rows.

`create_scorer` selects the fastest implementation that supports the module.
"""

import warnings
from collections.abc import Callable
from typing import Protocol, TypeGuard
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from neuroevo.kernels import threads
from neuroevo.kernels.layout import ACTIVATIONS, DenseStack
from neuroevo.kernels.losses import LOSSES, compute_loss, flatten_examples
from neuroevo.kernels.objective import FlatObjective
from neuroevo.kernels.scoring import fused
from neuroevo.kernels.scoring.population import AntitheticPopulation, LowRankPopulation, Population, split_range
from neuroevo.kernels.scoring.vectorized import VectorizedScorer, supports_vectorized_scorer

_MAX_BLOCK_ELEMENTS = {"cpu": 2**21, "cuda": 2**27}  # Activations or weights in memory at once, by device type.
_MIN_MULTIPLY_ADDS_PER_THREAD = 1.5e7
_MAX_TRITON_WIDTH = 64  # A wider layer does not fit in registers.
_VERIFICATION_TOLERANCE = 0.02  # Both relative and absolute.
_vectorization_results = WeakKeyDictionary[FlatObjective, bool]()

type _BatchedLayer = Callable[[Tensor], Tensor]


class Scorer(Protocol):
    """A loss function over whole populations."""

    def __call__(self, population: Population, /) -> Tensor:
        """Return one loss per individual."""


def _get_dense_stack(objective: FlatObjective) -> DenseStack | None:
    """Return the module's `DenseStack`, provided that its first layer receives 2-D inputs."""
    stack = objective.layout.stack
    return stack if stack and (stack.flattens_input or objective.examples.get_batch(slice(1))[0].ndim == 2) else None


def supports_fused_scorer(objective: FlatObjective, dtype: torch.dtype) -> bool:
    """Return whether `FusedScorer` applies: a float32 MLP on the CPU, with activations that the kernel implements."""
    stack = _get_dense_stack(objective)
    is_cpu_float32 = objective.weights.is_cpu and dtype == torch.float32
    return bool(stack and is_cpu_float32 and {*stack.activations} <= {*fused.ACTIVATION_CODES})


def create_capturable_scorer(objective: FlatObjective, dtype: torch.dtype) -> Scorer | None:
    """Return a scorer of all rows that never synchronizes with the host, or None if the objective allows none."""
    scorer = create_scorer(objective, None, dtype) if isinstance(objective.loss, str) else None
    return None if isinstance(scorer, LoopedScorer) else scorer


def supports_triton_scorer(scorer: Scorer, allows_tf32: bool) -> "TypeGuard[BatchedScorer]":
    """Return whether `TritonScorer` can replace `scorer`: a float32 MLP on CUDA whose layers fit in registers.

    The input may be wider only if `allows_tf32`, because the kernel then computes the first layer in TF32.
    """
    if not isinstance(scorer, BatchedScorer):
        return False
    weights = scorer.objective.weights
    is_narrow = max(scorer.stack.widths[1:] if allows_tf32 else scorer.stack.widths) <= _MAX_TRITON_WIDTH
    return is_narrow and weights.is_cuda and scorer.dtype == weights.dtype == torch.float32


def verify_scorer(scorer: Scorer, reference: Scorer, population: Population) -> None:
    """Raise RuntimeError unless both scorers give `population` the same losses, within the error of TF32."""
    actual, expected = (function(population).nan_to_num(torch.inf, torch.inf) for function in (scorer, reference))
    if not (is_close := torch.isclose(actual, expected, _VERIFICATION_TOLERANCE, _VERIFICATION_TOLERANCE)).all():
        raise RuntimeError(f"it gave a loss of {actual[~is_close][0]:g}, expected {expected[~is_close][0]:g}.")


def _can_vectorize(objective: FlatObjective, rows: Tensor | None) -> bool:
    """Return whether `VectorizedScorer` supports the objective and, on first use, agrees with the loop."""
    if objective not in _vectorization_results:
        _vectorization_results[objective], weights = False, objective.weights.clone()
        if supports_vectorized_scorer(objective):
            try:
                scorer = VectorizedScorer(objective, rows, weights.dtype)
                # The loop leaves the last individual's weights in the module.
                verify_scorer(scorer, LoopedScorer(objective, rows, weights.dtype), torch.stack([weights / 2, weights]))
                _vectorization_results[objective] = True
            except RuntimeError as error:
                warnings.warn(f"Scoring individuals separately, because vectorization failed: {error}", stacklevel=1)
    return _vectorization_results[objective]


def create_scorer(objective: FlatObjective, rows: Tensor | None, dtype: torch.dtype) -> Scorer:
    """Return the fastest scorer of `rows` (None for all). `dtype` may have less precision than the weights."""
    if (stack := _get_dense_stack(objective)) is None:
        # On a CPU, the grouped convolutions of a vectorized CNN are slower than the loop.
        is_vectorized = objective.weights.is_cuda and _can_vectorize(objective, rows)
        return (VectorizedScorer if is_vectorized else LoopedScorer)(objective, rows, dtype)
    return (FusedScorer if supports_fused_scorer(objective, dtype) else BatchedScorer)(objective, stack, rows, dtype)


class LoopedScorer:
    """Scores any module, by loading each individual's weights into it in turn."""

    def __init__(self, objective: FlatObjective, rows: Tensor | None, dtype: torch.dtype) -> None:
        self.objective, self.rows, self.use_bfloat16 = objective, rows, dtype == torch.bfloat16

    def __call__(self, population: Population) -> Tensor:
        weights = self.objective.weights
        # With its cache enabled, autocast would reuse the first individual's weights for all the others.
        with torch.autocast(weights.device.type, torch.bfloat16, enabled=self.use_bfloat16, cache_enabled=False):
            losses = [self.objective.compute_loss(population[i : i + 1][0], self.rows) for i in range(len(population))]
        return weights.new_tensor(
            losses, dtype=weights.dtype if isinstance(self.objective.loss, str) else torch.float64
        )


class BatchedScorer:
    """Scores a `DenseStack` by batched matrix products, in blocks of individuals and rows.

    Activations have shape (individual, unit, example).
    """

    def __init__(self, objective: FlatObjective, stack: DenseStack, rows: Tensor | None, dtype: torch.dtype) -> None:
        self.objective, self.stack, self.dtype = objective, stack, dtype
        x, self.y = objective.examples.get_batch(slice(None) if rows is None else rows)
        self.x = flatten_examples(x).to(dtype)
        self.max_block_elements = _MAX_BLOCK_ELEMENTS.get(x.device.type, 2**21)

    def __call__(self, population: Population) -> Tensor:
        if self.objective.mask is not None and isinstance(population, AntitheticPopulation):
            population = population[:]
        max_width = max(self.stack.widths[1:])
        row_blocks = split_range(len(self.x), self.max_block_elements // (16 * max_width))
        elements_per_individual = max(
            row_blocks[0].stop * max_width, len(self.x) * self.stack.widths[-1], len(self.objective.weights)
        )
        block_size = 2 * max(1, self.max_block_elements // elements_per_individual // 2)  # Even, to keep pairs whole.
        losses = []
        for block in split_range(len(population), block_size):
            layers = self._create_layers(population, block)
            outputs = torch.cat([self._apply_layers(layers, self.x[rows].T) for rows in row_blocks], dim=2)
            losses.append(self._compute_losses(outputs.mT.to(self.objective.weights.dtype)))
        return torch.cat(losses)

    def _compute_losses(self, outputs: Tensor) -> Tensor:
        """Return one loss per individual, given outputs of shape (individual, example, unit)."""
        if isinstance(loss := self.objective.loss, str):
            return LOSSES[loss](outputs, flatten_examples(self.y))
        return torch.stack([compute_loss(loss, output.contiguous(), self.y) for output in outputs]).double()

    def _apply_layers(self, layers: list[_BatchedLayer], values: Tensor) -> Tensor:
        for layer, activation in zip(layers, self.stack.activations, strict=True):
            values = ACTIVATIONS[activation](layer(values))
        return values

    def _create_layers(self, population: Population, block: slice) -> list[_BatchedLayer]:
        layout = self.objective.layout
        if isinstance(population, LowRankPopulation):
            center = layout.split_parameters(population.center.to(self.dtype))
            factors = list(population.iterate_factors(slice(block.start // 2, block.stop // 2)))
            layer_terms = zip(center[::2], center[1::2], factors[::2], factors[1::2], strict=True)
            return [
                _create_low_rank_layer(matrix, bias, left, right, bias_noise, population.scale)
                for matrix, bias, (left, right), (bias_noise, _) in layer_terms
            ]
        parameters = layout.split_parameters(self.objective.apply_mask(population[block]).to(self.dtype))
        return [_create_dense_layer(*pair) for pair in zip(parameters[::2], parameters[1::2], strict=True)]


def _create_dense_layer(matrices: Tensor, biases: Tensor) -> _BatchedLayer:
    matrices = matrices.contiguous()  # Makes the first layer, whose input is shared, a single matrix product.
    return lambda values: (matrices @ values).add_(biases[..., None])


def _create_low_rank_layer(
    matrix: Tensor, bias: Tensor, left: Tensor, right: Tensor | None, bias_noise: Tensor, scale: float
) -> _BatchedLayer:
    """Return the layer with weights `matrix` plus and minus `scale * left @ right`, without forming that product."""
    assert right is not None
    left, bias_noise = (
        torch.stack([noise, -noise], 1).flatten(0, 1).mul_(scale).to(matrix.dtype) for noise in (left, bias_noise)
    )
    right = right.repeat_interleave(2, dim=0).to(matrix.dtype)
    return lambda values: torch.baddbmm(matrix @ values, left, right @ values).add_((bias + bias_noise)[..., None])


class TritonScorer(BatchedScorer):
    """Scores a narrow `DenseStack` on CUDA with one fused Triton kernel."""

    def __call__(self, population: Population) -> Tensor:
        from neuroevo.kernels.scoring.triton_mlp import run_population

        network = (self.stack.widths, self.stack.activations, self.x)
        if self.objective.mask is not None or isinstance(population, LowRankPopulation):
            population = self.objective.apply_mask(population[:])
        if self.objective.loss == "mse":
            return run_population(population, *network, flatten_examples(self.y).float())
        blocks = split_range(len(population), self.max_block_elements // (len(self.x) * self.stack.widths[-1]))
        if len(blocks) == 1:
            return self._compute_losses(run_population(population, *network))
        return torch.cat([self._compute_losses(run_population(population[block], *network)) for block in blocks])


class FusedScorer(BatchedScorer):
    """Scores a `DenseStack` on the CPU with the numba kernel, dividing the individuals among the available threads."""

    def __init__(self, objective: FlatObjective, stack: DenseStack, rows: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(objective, stack, rows, dtype)
        self.widths = np.array(stack.widths)
        self.activation_codes = np.array([fused.ACTIVATION_CODES[name] for name in stack.activations])
        self.input_tiles = _convert_to_tiles(self.x)
        # The kernel computes these two losses itself. For the others it gets no targets, and returns the outputs.
        self.target_tiles = (
            _convert_to_tiles(flatten_examples(self.y))
            if objective.loss in ("mse", "cross-entropy")
            else np.empty((0, 0), np.float32)
        )
        self.center_pre_activations, self.row_count = np.empty((0, 0), np.float32), len(self.x)
        tail_weight_count = len(objective.weights) - stack.widths[1] * (stack.widths[0] + 1)  # After the first layer.
        scratch_size = fused.TILE_SIZE * max(2, *stack.widths[1:], -(-tail_weight_count // fused.TILE_SIZE))
        # Torch aligns memory to cache lines and NumPy does not. A vector that spans two lines loads at half the speed.
        self.scratch_buffers = [self.x.new_empty(6, scratch_size).numpy() for _ in range(threads.get_thread_count())]

    def __call__(self, population: Population) -> Tensor:
        elements_per_individual = 0 if len(self.target_tiles) else self.row_count * self.stack.widths[-1]
        if isinstance(population, LowRankPopulation) or self.objective.mask is not None:
            elements_per_individual = max(elements_per_individual, len(self.objective.weights))
        block_size = max(threads.get_thread_count(), self.max_block_elements // max(elements_per_individual, 1))
        if isinstance(population, AntitheticPopulation) and self.objective.mask is None:
            center = population.center.numpy()
            if not len(self.center_pre_activations):
                shape = len(self.input_tiles), self.stack.widths[1] * fused.TILE_SIZE
                self.center_pre_activations = self.x.new_empty(shape).numpy()
            fused.apply_first_layer(center, self.widths, self.input_tiles, self.center_pre_activations)
            blocks = split_range(len(population) // 2, block_size)
            losses = [
                self._score_block(population.get_perturbations(block), center, population.scale) for block in blocks
            ]
        else:
            blocks = split_range(len(population), block_size)
            losses = [self._score_block(self.objective.apply_mask(population[block])) for block in blocks]
        return losses[0] if len(losses) == 1 else torch.cat(losses)

    def _score_block(self, block: Tensor, center: np.ndarray | None = None, scale: float = 0.0) -> Tensor:
        """Return the losses of the weight vectors in `block`, or with `center`, of the pairs that they perturb."""
        vectors, output_width = block.contiguous().numpy(), self.stack.widths[-1]
        sign_count = 1 if center is None else 2
        result_shape = (1, 1) if len(self.target_tiles) else (len(self.input_tiles), output_width * fused.TILE_SIZE)
        results = np.empty((sign_count * len(vectors), *result_shape), np.float32)
        shared_arguments = (
            vectors[0, :0] if center is None else center,
            np.float32(scale),
            self.center_pre_activations,
            self.widths,
            self.activation_codes,
            self.input_tiles,
            self.target_tiles,
            self.row_count,
            self.objective.loss == "cross-entropy",
        )
        multiply_add_count = vectors.size * sign_count * self.row_count
        thread_count = max(1, min(len(self.scratch_buffers), int(multiply_add_count / _MIN_MULTIPLY_ADDS_PER_THREAD)))

        def run_shard(item: tuple[slice, np.ndarray]) -> None:
            shard, scratch = item
            shard_results = results[sign_count * shard.start : sign_count * shard.stop]
            fused.run_population(vectors[shard], shard_results, scratch, *shared_arguments)

        shards = split_range(len(vectors), -(-len(vectors) // thread_count))
        threads.run_in_parallel(list(zip(shards, self.scratch_buffers, strict=False)), run_shard)
        if len(self.target_tiles):
            return torch.from_numpy(results[:, 0, 0])
        outputs = torch.from_numpy(results).unflatten(2, (output_width, fused.TILE_SIZE)).transpose(1, 2).flatten(2)
        return self._compute_losses(outputs[:, :, : len(self.x)].mT)


def _convert_to_tiles(values: Tensor) -> np.ndarray:
    """Convert (example, unit) values to one row per tile, in (unit, example) order. The last tile is zero-padded."""
    padded = torch.nn.functional.pad(values.float(), (0, 0, 0, -len(values) % fused.TILE_SIZE))
    return padded.unflatten(0, (-1, fused.TILE_SIZE)).mT.flatten(1).contiguous().numpy()
