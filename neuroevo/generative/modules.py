"""The torch modules of a generator, its latent distribution and the discriminator."""

import itertools
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.records import Genome
from neuroevo.generative.layer_spec import GeneratorLayerSpec, estimate_em_cost

_MAX_EM_ROW_COUNT, _MAX_EM_COST = 10_000, 4.4e9  # They limit EM to seconds, since no deadline can interrupt it.
_LOGIT_SCALE = 10.0  # Multiplies the outputs of a one-hot block.
_TEMPERATURE = 0.5  # Of the Gumbel-softmax gradient, relative to the unscaled outputs.


class LatentDistribution(nn.Module):
    """The input distribution of a generator: normal, uniform, a learned mixture, or a mixture fitted by EM."""

    def __init__(self, kind: str, size: int, component_count: int) -> None:
        super().__init__()
        self.kind, self.size = kind, size
        if kind == "mixture":
            self.means = nn.Parameter(torch.randn(component_count, size))
            self.scales = nn.Parameter(torch.full((component_count, size), 0.2))
        if kind == "fitted":
            self.means = nn.Parameter(torch.zeros(component_count, size), requires_grad=False)
            self.factors = nn.Parameter(torch.eye(size).repeat(component_count, 1, 1), requires_grad=False)
            self.shares = nn.Parameter(torch.ones(component_count), requires_grad=False)

    def fit(self, rows: np.ndarray, seed: int) -> None:
        """Fit a Gaussian mixture to `rows`, so that every mode is covered before adversarial training starts."""
        from sklearn.mixture import GaussianMixture
        from threadpoolctl import threadpool_limits

        rows = np.random.default_rng(seed).permutation(rows)[:_MAX_EM_ROW_COUNT].astype(float)
        with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
            max_iterations = int(
                np.clip(_MAX_EM_COST / (len(rows) * len(self.means) * estimate_em_cost(self.size)), 5, 40)
            )
            mixture = GaussianMixture(
                len(self.means), reg_covar=1e-8, max_iter=max_iterations, random_state=seed % 2**32
            )
            mixture.fit(rows)
        values = (mixture.means_, np.linalg.cholesky(mixture.covariances_), mixture.weights_)
        for parameter, value in zip((self.means, self.factors, self.shares), values, strict=True):
            parameter.copy_(torch.from_numpy(value))

    def forward(self, count: int, device: torch.device) -> Tensor:
        """Return `count` latent vectors."""
        if self.kind == "uniform":
            return torch.rand(count, self.size, device=device) * 2 - 1
        noise = torch.randn(count, self.size, device=device)
        if self.kind == "mixture":
            component_indices = torch.randint(len(self.means), (count,), device=device)
            return (
                self.means.index_select(0, component_indices) + self.scales.index_select(0, component_indices) * noise
            )
        if self.kind == "fitted":
            component_indices = torch.multinomial(self.shares, count, replacement=True)
            return self.means[component_indices] + (self.factors[component_indices] @ noise[:, :, None])[:, :, 0]
        return noise


class GeneratorModule(nn.Module):
    """A generator network, including its latent distribution. A fitted latent is added to its output."""

    def __init__(
        self, genome: Genome, specs: Sequence[GeneratorLayerSpec], shape: tuple[int, ...], one_hot_widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.shape, self.choices = shape, one_hot_widths
        self.latent = LatentDistribution(genome["latent"], genome["noise"], genome["components"])
        *hidden_specs, output_spec = specs
        # Layers are numbered from the output, so the later ones inherit their weights when one is added or removed.
        self.body = nn.Sequential()
        for index, (spec, width) in enumerate(zip(hidden_specs, genome["layers"], strict=True)):
            block = [_build_layer(spec)]
            if len(shape) == 3:
                block += [nn.Unflatten(1, (width, *specs[1].input_size))] * (index == 0) + [nn.GroupNorm(1, width)]
            self.body.add_module(str(len(hidden_specs) - index) if index else "first", nn.Sequential(*block, nn.ReLU()))
        self.body.add_module("last", output := _build_layer(output_spec))
        for parameter in output.parameters() if genome["latent"] == "fitted" else ():
            nn.init.zeros_(parameter)

    def forward(self, count: int) -> Tensor:
        """Return `count` encoded samples, drawn with torch's global random number generator."""
        latent = self.latent(count, next(self.body.parameters()).device)
        generated = self.body(latent) + latent if self.latent.kind == "fitted" else self.body(latent)
        if len(self.shape) == 3:
            return generated[:, :, : self.shape[1], : self.shape[2]].tanh()
        if not self.choices:
            return generated
        continuous, *logit_blocks = generated.split([self.shape[0] - sum(self.choices), *self.choices], dim=1)
        one_hot_blocks = (
            nn.functional.gumbel_softmax(_LOGIT_SCALE * logits, _LOGIT_SCALE * _TEMPERATURE, hard=True)
            for logits in logit_blocks
        )
        return torch.cat([continuous, *one_hot_blocks], dim=1)


def _build_layer(spec: GeneratorLayerSpec) -> nn.Module:
    input_width, output_width, kernel_size = spec.input_width, spec.output_width, spec.kernel_size
    if not kernel_size:
        return nn.Linear(input_width, output_width)
    if kernel_size == 3:
        return nn.Conv2d(input_width, output_width, 3, padding=1)
    return nn.ConvTranspose2d(input_width, output_width, 4, 2, 1)


def build_discriminator(shape: Sequence[int], width: int) -> nn.Module:
    """Return a network that outputs one logit for each sample. `EGan` requires that samples do not interact."""
    layers: list[nn.Module] = []
    if len(shape) == 1:
        for input_width, output_width in itertools.pairwise([shape[0], width, width, width]):
            layers += [nn.Linear(input_width, output_width), nn.LeakyReLU(0.2)]
        return nn.Sequential(*layers, nn.Linear(width, 1), nn.Flatten(0))
    (channels, image_height, image_width), output_channels = shape, max(width // 4, 1)
    while not layers or max(image_height, image_width) > 4:
        layers += [nn.Conv2d(channels, output_channels, 3, 2, 1), nn.LeakyReLU(0.2)]
        channels, output_channels = output_channels, min(2 * output_channels, width)
        image_height, image_width = (image_height + 1) // 2, (image_width + 1) // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * image_height * image_width, 1), nn.Flatten(0))
