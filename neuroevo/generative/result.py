"""`Generator`, a trained GAN generator loaded from a run of `neuroevo.gan`."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import safetensors.torch
import torch
from torch import nn

from neuroevo.core.errors import InputError, wrap_read_errors
from neuroevo.core.records import CompletedTrial
from neuroevo.data.readers.raw import check_size
from neuroevo.generative.codec import StoredCodec
from neuroevo.generative.encoding import GeneratorEncoding
from neuroevo.generative.evaluator import generate_samples
from neuroevo.kernels.default_dtype import use_default_dtype
from neuroevo.kernels.state_dict import filter_weights
from neuroevo.storage.schema import JsonObject

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    from PIL.Image import Image


class Generator:
    """A trained generator, as `Run.pick` returns it. Its samples have the data's columns, units and categories.

    Attributes:
        id: The trial id.
        architecture: A one-line description of the network.
        genome: The genes that define the network and its training.
        params: The number of parameters.
        flops: The floating-point operations per sample.
        val_error: The distance between its samples and the validation split; lower is better.
        test_error: The distance to the test split; None until the run has finished, or without a test split.
        test_scores: All test metrics, by name.
        module: The torch module. `module(count)` returns `count` samples in the encoded form that it was trained on.
    """

    def __init__(
        self, completed: CompletedTrial, test_scores: Mapping[str, float], manifest: JsonObject, weights: bytes
    ) -> None:
        trial = completed.trial
        self.id, self.architecture, self.genome = trial.id, trial.architecture, trial.genome
        self.params, self.flops = trial.cost["params"], trial.cost["flops"]
        self.val_error, self.test_error, self.test_scores = completed.loss, test_scores.get("error"), dict(test_scores)
        self._codec, self._shape = StoredCodec.parse({"codec": manifest["codec"]}).codec, manifest["shape"]
        with torch.random.fork_rng([]), use_default_dtype():
            module = GeneratorEncoding(
                manifest["encoding"], self._shape, self._codec.one_hot_widths, 0, {}
            ).build_module(trial.genome)
        with wrap_read_errors(f"the weights of generator {trial.id}"):
            module.load_state_dict(filter_weights(safetensors.torch.load(weights)))
        self.module: nn.Module = module.eval()

    def sample(self, count: int, seed: int | None = None) -> pd.DataFrame | np.ndarray:
        """Generate samples in the format of the training data.

        Args:
            count: The number of samples.
            seed: The seed of the noise. By default each call returns different samples.

        Returns:
            An array of points or images, or a DataFrame if the data was a table.

        Raises:
            InputError: If `count` is less than 1, or the samples would not fit in memory.
        """
        if count < 1:
            raise InputError(f"The count of samples must be 1 or more, not {count}.")
        check_size((count, *self._shape), f"{count:,} samples")
        return self._codec.decode(
            generate_samples(self.module, count, secrets.randbits(62) if seed is None else seed).cpu().numpy()
        )

    def render_samples(self, samples: pd.DataFrame | np.ndarray) -> Image:
        """Render samples as a Pillow image: a grid of images, or a scatter plot of two-dimensional points.

        Args:
            samples: A return value of `sample`.

        Raises:
            InputError: If the samples are neither displayable images nor points with two numeric columns.
        """
        from neuroevo.generative.pictures import render_image_grid, render_scatter_plot

        return (
            render_image_grid(cast("np.ndarray", samples), self._codec.span)
            if self._codec.kind == "images"
            else render_scatter_plot(samples)
        )

    def __repr__(self) -> str:
        return f"Generator(id={self.id}, params={self.params}, val_error={self.val_error:.4g}, {self.architecture!r})"
