"""The worker side of a GAN run: trains one island for one trial, and scores its generator."""

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.records import TrialBudget
from neuroevo.data.task import ChannelNormalization
from neuroevo.generative.config import GanConfig
from neuroevo.generative.egan import EGan
from neuroevo.generative.metrics import MAX_SAMPLE_COUNT, ImageFeatures, compute_sample_metrics
from neuroevo.generative.modules import build_discriminator
from neuroevo.generative.samples import GanData
from neuroevo.kernels import hardware
from neuroevo.kernels.default_dtype import use_default_dtype
from neuroevo.kernels.device_data import DeviceData
from neuroevo.kernels.state_dict import flatten_state
from neuroevo.problems.base import WorkerContext
from neuroevo.problems.training_evaluator import ModuleBuilder, TrainingEvaluator
from neuroevo.trainers.evaluator import TrainingOutput, TrainingRequest

_CHUNK_SIZE = 250  # Samples per forward pass.
_MAX_COMPARED_IMAGES, _MAX_COMPARED_VALUES = 5000, 10_000_000  # Limits on the training data in the copy check.
_FEATURE_FIT_IMAGE_COUNT = 1000
_FINAL_PENALTY_RATIO = 0.01  # The last gradient penalty weight, relative to the first.
_DECAY_FRACTION = 0.4  # The final fraction of the run, in which the learning rates decay linearly to zero.


@torch.no_grad()
@use_default_dtype()
def generate_samples(generator: nn.Module, count: int, seed: int) -> Tensor:
    """Return `count` encoded samples from the noise of `seed`. Torch's global RNG state is preserved."""
    device = next(generator.parameters()).device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        hardware.seed_generators(device, seed)
        return torch.cat([generator(min(_CHUNK_SIZE, count - start)) for start in range(0, count, _CHUNK_SIZE)])


class GanEvaluator(TrainingEvaluator):
    """Provides real examples to an island, and compares its generator's samples with held-out examples."""

    def __init__(self, data: GanData, builder: ModuleBuilder, context: WorkerContext) -> None:
        super().__init__(builder, context)
        self.data = data
        low, high = getattr(self.data.codec, "span", (-1, 1))
        normalization = ChannelNormalization(((low + high) / 2,), ((high - low) / 2,))
        self._device_data = {
            split: DeviceData(rows, normalization, self.device) for split, rows in self.data.splits.items()
        }
        self._feature_cache: dict[str, Tensor] = {}
        self.scoring_seconds = 0.0

    def sample_real_batch(self, count: int) -> Tensor:
        """Return `count` training examples, drawn with replacement."""
        return self._device_data["train"].get_batch(
            torch.randint(len(self._device_data["train"]), (count,), device=self.device)
        )

    def compute_metrics(self, module: nn.Module, split: str) -> dict[str, float]:
        """Return the sample-quality metrics on `split`. All generators get the same noise, to reduce variance."""
        samples = generate_samples(module, MAX_SAMPLE_COUNT, seed=int(split == "test"))
        if not samples.isfinite().all():
            return {"error": math.nan}
        training_count, quantized = _MAX_COMPARED_IMAGES, None
        if (codec := self.data.codec).kind == "table":
            training_count = max(training_count, _MAX_COMPARED_VALUES // self.data.shape[0])
            quantized = torch.as_tensor(codec.quantize_rows(samples.cpu().numpy()), device=self.device)
        held_out_features = self._get_real_features(split, MAX_SAMPLE_COUNT)
        training_features = self._get_real_features("train", training_count)
        sample_features = self._feature_extractor(samples)
        scores = compute_sample_metrics(sample_features, held_out_features, training_features, quantized)
        if len(self.data.shape) == 3:
            # A classifier separates nearly all generated images from real ones, so its error cannot rank generators.
            scores["error"] = scores["frechet"] / float(held_out_features.var(0).sum())
        mixture = self.data.mixture
        return scores | (mixture.compute_coverage(self.data.codec.decode(samples.cpu().numpy())) if mixture else {})

    @cached_property
    def _feature_extractor(self) -> Callable[[Tensor], Tensor]:
        if len(self.data.shape) != 3:
            return torch.as_tensor
        return ImageFeatures(self._sample_rows("train", _FEATURE_FIT_IMAGE_COUNT))

    def _get_real_features(self, split: str, max_count: int) -> Tensor:
        if split not in self._feature_cache:
            self._feature_cache[split] = self._feature_extractor(self._sample_rows(split, max_count))
        return self._feature_cache[split]

    def _sample_rows(self, split: str, max_count: int) -> Tensor:
        """Return a fixed random subset of `split`. Files are often sorted by class, so a prefix would be biased."""
        indices = np.random.default_rng(0).permutation(len(self._device_data[split]))[:max_count]
        return self._device_data[split].get_batch(torch.as_tensor(indices, device=self.device))


def train_island(config: GanConfig, evaluator: GanEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
    """Run E-GAN for one trial, and return the exponential moving average of the generator's weights."""
    [module], [genes], tracker, state = request.modules, request.genomes, request.budget_tracker, request.state
    if state is None and genes["latent"] == "fitted":
        module.latent.fit(evaluator.data.splits["train"], request.seed)  # type: ignore[union-attr, operator]
    discriminator = build_discriminator(evaluator.data.shape, config.critic_width).to(evaluator.device)
    uses_bfloat16 = len(evaluator.data.shape) == 3 and hardware.has_bfloat16(evaluator.device)
    island = EGan(
        module, discriminator, evaluator.sample_real_batch, config, np.random.default_rng(request.seed), uses_bfloat16
    )
    average_weights, win_counts = island.generator.weights.clone(), Counter[str]()
    if state is not None:
        island_state = {key: value for key, value in state.items() if key != "layers"}
        if state["layers"] == genes["layers"]:
            island.load_state_dict(island_state)
        else:  # The generator continues from the averaged weights that it inherited.
            island.load_discriminator_state(island_state)
    max_steps = tracker.trial_budget.pause_after if isinstance(tracker.trial_budget.pause_after, int) else math.inf
    while tracker.step_count < max_steps and time.monotonic() < tracker.deadline - evaluator.scoring_seconds:
        progress = (
            _compute_progress(tracker.trial_budget, tracker.step_count, time.monotonic() - tracker.start_time)
            * config.anneal
        )
        decay_factor = min(1, (1 - progress) / _DECAY_FRACTION)
        for _ in range(config.critic_steps):
            island.train_discriminator(
                genes["critic_rate"] * decay_factor, genes["penalty"] * _FINAL_PENALTY_RATIO**progress
            )
        island.evolve_generators(genes["rate"] * decay_factor)
        ema_decay = min(config.average, island.generator_step_count / (island.generator_step_count + 10))
        average_weights.lerp_(island.parents[0, 0], 1 - ema_decay)
        win_counts[island.best_mutation] += 1
        tracker.step_count += 1
    island.generator.weights.copy_(average_weights)
    output = TrainingOutput("bfloat16" if uses_bfloat16 else "float32")
    output.evaluate_checkpoint(evaluator, module)
    evaluator.scoring_seconds = output.scoring_seconds
    output.scores = {
        **output.scores,
        **{f"won_{name}": win_counts[name] / max(tracker.step_count, 1) for name in config.mutations},
    }
    output.state = flatten_state(island.state_dict() | {"layers": genes["layers"]})
    return [output]


def _compute_progress(budget: TrialBudget, steps: int, seconds: float) -> float:
    """Return the fraction of the island's quota that is used, after this trial's `steps` and `seconds`."""
    by_steps = (budget.spent.steps + steps) / (budget.quota.steps or math.inf)
    return min(1, max(by_steps, (budget.spent.seconds + seconds) / (budget.quota.seconds or math.inf)))
