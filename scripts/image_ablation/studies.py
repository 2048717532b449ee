"""The studies: randomized factorial designs, in which every run draws a level of every factor independently."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from neuroevo.core.records import Genome
from neuroevo.encodings import make_encoding, read_encoding_config
from neuroevo.kernels.training.cost_model import STEP_COSTS

INPUT_SHAPES = {"fashion": (1, 28, 28), "cifar": (3, 32, 32), "mnist": (1, 28, 28)}
#: The factors that are consecutive parts of an architecture. `parse_layers` describes their notation.
LAYER_FACTORS = ("stem", "stage2", "stage3", "stage4")
_LAYER_KINDS = {"c": "conv", "s": "separable", "r": "residual"}
_GENE_NAMES = ("activation", "grid", "rate", "weight_decay", "smoothing", "batch", "dropout")


@dataclass(frozen=True)
class Study:
    """A number of runs on one data set. The first level of each factor is the reference of its effects."""

    data_name: str
    step_count: int  #: At a batch size of 128. Other sizes train on the same number of images.
    run_count: int
    settings: Mapping[str, Any]
    factors: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def draw_levels(self) -> list[dict[str, Any]]:
        """Return the factor levels of each run. The levels of a factor are equally frequent."""
        rng = np.random.default_rng(0)
        orders = {name: rng.permutation(self.run_count) % len(levels) for name, levels in self.factors.items()}
        return [{name: self.factors[name][orders[name][run]] for name in orders} for run in range(self.run_count)]


def parse_layers(text: str, scale: float) -> list[Genome]:
    """Parse layers such as "c5/2:1 s3:2 p r3": kind, kernel, optional stride and relative width; p is max pooling."""
    layers: list[Genome] = []
    for token in text.split():
        operation, _, relative_width = token.partition(":")
        layer: Genome = {"kind": "pool"} if token == "p" else {"kind": _LAYER_KINDS[token[0]], "kernel": int(token[1])}
        if relative_width:
            width = float(relative_width) * scale
            multiple = 8 if width > 48 else 4 if width > 24 else 1
            layer |= {"width": round(width / multiple) * multiple, "stride": int(operation.partition("/")[2] or 1)}
        layers.append(layer)
    return layers


def create_genome(data_name: str, settings: Mapping[str, Any]) -> tuple[Genome, dict[str, Any]]:
    """Return the genome that `settings` describe, and the remaining settings, which are those of a `Recipe`.

    The widths have the given `scale`, or the largest within `max_params`, or within `max_step_ms` on a CPU core.
    """
    encoding, costs = make_encoding(read_encoding_config("cnn"), INPUT_SHAPES[data_name], 10), STEP_COSTS["cpu"]
    remaining = dict(settings)
    text = " ".join(remaining.pop(name, "") for name in LAYER_FACTORS)
    genes = {name: remaining.pop(name) for name in _GENE_NAMES if name in remaining}
    max_params, max_step_ms = remaining.pop("max_params", np.inf), remaining.pop("max_step_ms", np.inf)
    for scale in [remaining.pop("scale")] if "scale" in remaining else np.geomspace(64, 2, 70):
        genome = encoding.create_genome(parse_layers(text, scale), genes)
        value_count = sum(
            np.prod(spec.input_shape) + np.prod(spec.output_shape) for spec in encoding.get_layer_specs(genome)
        )
        cost = encoding.cost(genome)
        row_seconds = 3 * cost["flops"] * costs.seconds_per_flop + value_count * costs.seconds_per_module_activation
        if cost["params"] <= max_params and 128e3 * row_seconds <= max_step_ms:
            break
    return genome, remaining


_SMALL = {"stem": "c3:1 p s3:2 p s3:2 s3:3", "scale": 10, "grid": 2, "rate": 0.032, "weight_decay": 0.01}
_LARGE = {"stem": "c3:1 p c3:2 p c3:2 p c3:4", "scale": 24, "grid": 2, "rate": 0.016, "weight_decay": 0.1}
_LARGE |= {"smoothing": 0.1}
TEACHER = _LARGE | {"scale": 32, "activation": "silu", "smoothing": 0.0, "shift": "grouped"}

_TECHNIQUES = {
    "whitening": ["none", "layer", "init"],
    "dirac": [False, True],
    "init_scale": [1.0, 3.0],
    "flip": ["none", "random", "alternating"],
    "shift": ["none", "grouped", "per-image", "one-pixel"],
    "cutout": [False, True],
    "bias_rate": [1.0, 4.0],
    "norm_momentum": [0.1, 0.4],
    "frozen_norm_scale": [False, True],
    "logit_scale": [1.0, 0.25],
    "schedule": ["linear", "cosine", "trapezoid"],
    "warmup": [0.05, 0.2],
    "averaging": ["none", "ema", "lookahead"],
    "resolution": ["full", "progressive"],
    "beta1": [0.9, 0.8],
    "activation": ["relu", "silu"],
}
_SMALL_TECHNIQUES = _TECHNIQUES | {"temperature": [0.0, 1.0, 4.0], "rate": [0.032, 0.016], "smoothing": [0.0, 0.1]}
_LARGE_TECHNIQUES = _TECHNIQUES | {"max_precondition_dim": [320, 640], "rate": [0.016, 0.008]}
_MUON = {"muon_rate": [0.0, 0.03, 0.06, 0.12, 0.24], "muon_momentum": [0.9, 0.6]}
_AUGMENTED = {"activation": "silu", "flip": "random", "shift": "grouped"}
_SMALL_ARCHITECTURES = {
    "stem": ["c3:1 p", "c5:1 p", "c5/2:1", "c3:0.5 p", "c3:1.5 p"],
    "stage2": ["s3:2 p", "s5:2 p", "c3:1 p", "s3:1.5 s3:2 p"],
    "stage3": ["s3:2", "s3:2 s3:2", "s5:2", "s3:2 s3:2 s3:2", "s3:2 r1"],
    "stage4": ["", "p s3:3", "s3:3"],
    "grid": [2, 1, 3],
}
_LARGE_ARCHITECTURES = {
    "stem": ["c3:1 p", "c5/2:1", "c3:0.5 p", "c5:1 p"],
    "stage2": ["c3:2 p", "c3:1 p", "c3:1 c3:2 p", "c3:1 r3 p", "s3:2 p"],
    "stage3": ["c3:2", "c3:2 c3:2", "c3:3", "c3:2 r3"],
    "stage4": ["p c3:4", "", "p c3:4 r3", "p c3:2"],
    "grid": [2, 1, 4],
}
_SMALL_ARCHITECTURE_STUDY = Study(
    "fashion",
    2000,
    60,
    {"max_params": 5000, "rate": 0.032, "weight_decay": 0.01, "activation": "silu"},
    _SMALL_ARCHITECTURES,
)
_LARGE_ARCHITECTURE_STUDY = Study(
    "fashion",
    2000,
    48,
    {"max_step_ms": 55, "rate": 0.016, "weight_decay": 0.1, "smoothing": 0.1, **_AUGMENTED},
    _LARGE_ARCHITECTURES,
)

STUDIES = {
    "techniques-small-long": Study("fashion", 2000, 72, _SMALL, _SMALL_TECHNIQUES),
    "techniques-large-long": Study("fashion", 2000, 72, _LARGE, _LARGE_TECHNIQUES),
    "techniques-small-short": Study("fashion", 400, 72, _SMALL, _SMALL_TECHNIQUES),
    "techniques-large-short": Study("fashion", 400, 72, _LARGE, _LARGE_TECHNIQUES),
    "techniques-cifar": Study("cifar", 800, 72, _LARGE, _LARGE_TECHNIQUES),
    "techniques-mnist": Study("mnist", 400, 72, _SMALL, _SMALL_TECHNIQUES | {"flip": ["none"]}),
    "muon-small": Study("fashion", 1000, 15, _SMALL, _MUON),
    "muon-large": Study("fashion", 1000, 15, _LARGE | _AUGMENTED, _MUON),
    "architectures-small": _SMALL_ARCHITECTURE_STUDY,
    "architectures-small-mnist": replace(_SMALL_ARCHITECTURE_STUDY, data_name="mnist", step_count=400),
    "architectures-large-cifar": replace(_LARGE_ARCHITECTURE_STUDY, data_name="cifar", step_count=800),
    "architectures-large": _LARGE_ARCHITECTURE_STUDY,
    "gpu-scale": Study(
        "fashion",
        8000,
        12,
        {"grid": 1, "rate": 0.008, "smoothing": 0.1, "batch": 256, **_AUGMENTED},
        {
            "stem": ["c3:1 p c3:2 p c3:2 p c3:4", "c3:1 c3:1 p c3:2 c3:2 p c3:4 r3"],
            "scale": [32, 64],
            "cutout": [False, True],
            "weight_decay": [0.1, 0.3],
        },
    ),
    "fidelity-full": replace(_LARGE_ARCHITECTURE_STUDY, step_count=120),
    "fidelity-half": replace(
        _LARGE_ARCHITECTURE_STUDY, step_count=120, settings={**_LARGE_ARCHITECTURE_STUDY.settings, "resolution": "half"}
    ),
}
