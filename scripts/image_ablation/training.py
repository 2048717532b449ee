"""One CNN's training by neuroevo's own step, with optional techniques that mostly follow airbench (Jordan 2024)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from neuroevo.core.records import Genome
from neuroevo.data.task import SupervisedTask
from neuroevo.encodings import make_encoding, read_encoding_config
from neuroevo.kernels.adam import Adam
from neuroevo.kernels.cuda_graphs import EagerRunner
from neuroevo.kernels.device_data import DeviceData, compute_outputs, iterate_shuffled_batches
from neuroevo.kernels.training.autograd import AutogradModel

_LOW_RESOLUTION_FRACTION, _LOW_RESOLUTION_SCALE = 0.4, 0.72
_AVERAGING_INTERVAL = 5
_SCHEDULES = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "trapezoid": lambda progress: min(1, 2 * (1 - progress)),
}


@dataclass(frozen=True)
class Recipe:
    """The training options that are not genes. The defaults use none of the techniques."""

    whitening: str = "none"  #: "layer" prepends a frozen 2x2 convolution; "init" initializes the first convolution.
    dirac: bool = False
    init_scale: float = 1.0  #: Multiplies the initial convolution weights.
    muon_rate: float = 0.0  #: If positive, Muon trains the convolutions and Adam the other parameters.
    muon_momentum: float = 0.9
    max_precondition_dim: int = 320
    beta1: float = 0.9
    flip: str = "none"  #: "random", or "alternating" between epochs.
    shift: str = "none"  #: "grouped" (neuroevo's), "per-image", or "one-pixel".
    cutout: bool = False
    bias_rate: float = 1.0  #: Multiplies the learning rate of the batch normalization biases.
    norm_momentum: float = 0.1
    frozen_norm_scale: bool = False
    logit_scale: float = 1.0
    schedule: str = "linear"
    warmup: float = 0.05
    averaging: str = "none"  #: "ema" or "lookahead".
    resolution: str = "full"  #: "progressive" starts on smaller images; "half" trains and validates on halved sides.
    temperature: float = 0.0  #: If positive, half of the loss is distillation from cached teacher logits.


class ImageData:
    """A task's training and validation images on a device."""

    def __init__(self, task: SupervisedTask, device: torch.device) -> None:
        self.task, self.device = task, device
        self.inputs = {name: DeviceData(task.splits[name].x, task.normalization, device) for name in ("train", "val")}
        self.labels = {name: torch.tensor(task.splits[name].y, device=device).long() for name in self.inputs}
        self.teacher_logits = torch.zeros(task.row_count, task.class_count, device=device)
        self.sample = self.inputs["train"].get_batch(slice(500)).cpu()


def compute_whitening_filters(images: Tensor, kernel: int) -> Tensor:
    """Return the filters that whiten the patches of `images`, by falling eigenvalue, each followed by its negative."""
    patches = functional.unfold(images, kernel, stride=3).mT.flatten(0, 1)
    eigenvalues, eigenvectors = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (eigenvectors / (eigenvalues + 5e-4).sqrt()).T.flip(0)
    return torch.stack([filters, -filters], 1).reshape(-1, images.shape[1], kernel, kernel)


@torch.no_grad()
def build_module(genome: Genome, recipe: Recipe, data: ImageData) -> nn.Module:
    """Return the network of `genome`, with the layers and initial weights that `recipe` asks for."""
    (channel_count, *sides), stem = data.task.input_shape, []
    if recipe.resolution == "half":
        sides, stem = [side // 2 for side in sides], [nn.AvgPool2d(2)]
    if recipe.whitening == "layer":
        whitening = nn.Conv2d(channel_count, 8 * channel_count, 2, padding="same")
        whitening.weight.requires_grad_(False).copy_(compute_whitening_filters(data.sample, 2))
        whitening.bias.zero_()
        channel_count, stem = whitening.out_channels, [*stem, whitening, nn.GELU()]
    encoding = make_encoding(read_encoding_config("cnn"), (channel_count, *sides), data.task.class_count)
    module = encoding.build_module(genome)
    first, *others = convolutions = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    if recipe.whitening == "init":
        filters = compute_whitening_filters(data.sample, first.kernel_size[0])[: first.out_channels]
        first.weight[: len(filters)] = (
            filters * first.weight[0].norm() / filters.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
        )
    for layer in others if recipe.dirac else ():
        if layer.weight.any():  # A residual branch stays zero.
            nn.init.dirac_(layer.weight[: layer.in_channels], layer.groups)
    for layer in convolutions:
        layer.weight.mul_(recipe.init_scale)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = recipe.norm_momentum
            layer.weight.requires_grad_(not recipe.frozen_norm_scale)
    if recipe.resolution == "progressive":
        spec = encoding.get_layer_specs(genome)[-1]
        module[-1].pool = nn.AdaptiveAvgPool2d(math.isqrt(spec.flat_input_size // spec.input_shape[0]))
    return nn.Sequential(*stem, module).to(data.device)


class RecipeModel(AutogradModel):
    """An `AutogradModel` whose batches, loss and update follow a `Recipe`."""

    def __init__(self, genome: Genome, recipe: Recipe, data: ImageData) -> None:
        hyperparameters = (genome["rate"], genome["weight_decay"], genome["smoothing"])
        max_precondition_dim = 0 if recipe.muon_rate else recipe.max_precondition_dim
        super().__init__(build_module(genome, recipe, data), *hyperparameters, max_precondition_dim, torch.float32)
        self.recipe, self.data, self.batch_size = recipe, data, genome["batch"]
        self.optimizer.adam = Adam(1 - recipe.beta1, 0.01)
        self.averages = [weights.clone() for weights in self.optimizer.weights]
        self.momenta = [torch.zeros_like(weights[0]) for weights in self.optimizer.weights[:-2]]
        for learning_rates in self.optimizer.learning_rates[:-2] if recipe.muon_rate else ():
            learning_rates.zero_()
        vector_rates, vectors = self.optimizer.learning_rates[-1].flatten(), self.optimizer.weights[-1]
        for layer in self.module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                start = layer.bias.storage_offset() - vectors.storage_offset()
                vector_rates[start : start + len(layer.bias)] *= recipe.bias_rate

    def iterate_steps(self, step_count: int, runner: EagerRunner) -> Iterator[int]:
        """Train for `step_count` steps, and yield the number of each."""
        recipe, row_count = self.recipe, self.data.task.row_count
        batches = iterate_shuffled_batches(row_count, self.batch_size, self.data.device)
        for step in range(step_count):
            progress = step / step_count
            is_small = recipe.resolution == "progressive" and progress < _LOW_RESOLUTION_FRACTION
            epoch = [float(step // (row_count // self.batch_size))] if recipe.flip == "alternating" else []
            runner.run_function(
                self._train_on_small_images if is_small else self._train_on_images, next(batches), *epoch
            )
            scale = min((step + 1) / step_count / recipe.warmup, 1) * _SCHEDULES[recipe.schedule](progress)
            if recipe.muon_rate:
                runner.run_function(self._apply_muon, scale * recipe.muon_rate)
            self.optimizer.step(scale, runner)
            is_last = step + 1 == step_count
            if recipe.averaging != "none" and ((step + 1) % _AVERAGING_INTERVAL == 0 or is_last):
                ema_rate = min(1.0, _AVERAGING_INTERVAL / (0.03 * step_count))
                runner.run_function(
                    self._average_weights, ema_rate if recipe.averaging == "ema" else 1 - 0.95**5 * progress**3
                )
            yield step + 1
        if recipe.averaging == "ema":
            torch._foreach_copy_(self.optimizer.weights, self.averages)

    def compute_logits(self, split: str) -> Tensor:
        """Return the float32 logits of `split`."""
        outputs = compute_outputs(self.module, self.data.inputs[split])
        return self.recipe.logit_scale * torch.as_tensor(outputs, device=self.data.device)

    def _train_on_images(self, indices: Tensor, epoch: Tensor | float = 0.0) -> None:
        self.compute_gradients(self._get_images(indices, epoch), indices)

    def _train_on_small_images(self, indices: Tensor, epoch: Tensor | float = 0.0) -> None:
        images = self._get_images(indices, epoch)
        self.compute_gradients(functional.interpolate(images, None, _LOW_RESOLUTION_SCALE, "bilinear"), indices)

    def _get_images(self, indices: Tensor, epoch: Tensor | float) -> Tensor:
        recipe, device = self.recipe, indices.device
        augment = "shift" * (recipe.shift == "grouped") + "flip" * (recipe.flip == "random")
        images = self.data.inputs["train"].get_batch(indices, augment)
        image_count, side = len(images), images.shape[-1]
        if recipe.flip == "alternating":
            images = torch.where(((indices + epoch) % 2 == 0).view(-1, 1, 1, 1), images.flip(3), images)
        if recipe.shift in ("per-image", "one-pixel"):
            max_shift = 1 if recipe.shift == "one-pixel" else -(-side // 14)
            windows = functional.pad(images, (max_shift,) * 4, mode="replicate").unfold(2, side, 1).unfold(3, side, 1)
            top, left = torch.randint(2 * max_shift + 1, (2, image_count), device=device)
            images = windows[torch.arange(image_count, device=device), :, top, left]
        if recipe.cutout:
            offsets = torch.arange(side, device=device) - torch.randint(side, (2, image_count, 1), device=device)
            rows, columns = offsets.abs() <= side // 7
            images = images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)
        return torch.empty_like(images, memory_format=torch.channels_last).copy_(images)

    def _compute_loss(self, x: Tensor, y: Tensor, absolute: bool) -> Tensor:
        """`y` holds row indices, which select both the labels and the teacher's logits."""
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
            logits = self.module(x).float() * self.recipe.logit_scale
        loss = functional.cross_entropy(logits, self.data.labels["train"][y], label_smoothing=self._label_smoothing)
        if temperature := self.recipe.temperature:
            targets = (self.data.teacher_logits[y] / temperature).softmax(1)
            return (loss + temperature**2 * functional.cross_entropy(logits / temperature, targets)) / 2
        return loss

    def _apply_muon(self, rate: Tensor | float) -> None:
        optimizer, beta = self.optimizer, self.recipe.muon_momentum
        for [weights], [gradient], momentum in zip(optimizer.weights, optimizer.gradients, self.momenta, strict=False):
            update = gradient.add(momentum.mul_(beta).add_(gradient), alpha=beta)
            is_tall = len(update) > update.shape[1]
            update = (update.T if is_tall else update) / (update.norm() + 1e-7)
            for _ in range(3):  # Newton-Schulz iteration.
                gram = update @ update.T
                update = torch.addmm(
                    update, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445
                )
            weights.mul_(len(weights) ** 0.5 / (weights.norm() + 1e-7)).sub_(rate * (update.T if is_tall else update))

    def _average_weights(self, rate: Tensor | float) -> None:
        for average, weights in zip(self.averages, self.optimizer.weights, strict=True):
            average.lerp_(weights, rate)
        if self.recipe.averaging == "lookahead":
            torch._foreach_copy_(self.optimizer.weights, self.averages)
