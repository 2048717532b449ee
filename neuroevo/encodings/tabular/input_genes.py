"""Input genes: for each column of a table and each kind of encoding, a resolution level from 0 (unused) to 9.

A genome stores them as one string of digits per kind, such as {"raw": "1101", "threshold": "0300"}. The operators here
take and return them as a matrix with a row per kind and a column per table column.
"""

from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
from numpy.random import Generator

from neuroevo.core.errors import InputError, format_names
from neuroevo.data.table_profile import TableProfile
from neuroevo.encodings.tabular.config import InputKind, InputRecipe

KINDS: tuple[InputKind, ...] = get_args(InputKind)
RAW, PIECEWISE, THRESHOLD, PERIODIC, QUANTILE, EMBEDDING, TARGET = range(len(KINDS))
#: The number of bins, thresholds, harmonics or dimensions at each level.
LEVEL_SIZES = np.array([0, 1, 2, 3, 5, 8, 16, 32, 64, 128])
_MAX_HARMONIC_COUNT, _MAX_QUANTILE_BIN_COUNT, _MAX_EMBEDDING_DIMENSION = 16, 16, 8
_MAX_FULL_RESOLUTION_COUNT = 12  # More columns than this share their bins, so that a wide table stays affordable.
_INITIAL_LEVELS = np.array([1, 3, 1, 1, 4, 1, 1])  # By kind: the level at which a mutation or a recipe adds it.
_MIN_LEVELS = np.array([1, 2, 1, 1, 2, 1, 1])[:, None]  # A single bin would only repeat the raw input.


class InputSpace:
    """The valid input genes for one table, with their costs and their variation operators."""

    def __init__(self, profile: TableProfile, allowed_kinds: Sequence[InputKind]) -> None:
        self.profile, self.widths = profile, np.array(profile.widths)
        self.importances = np.array(profile.importances) + 1e-6
        self.is_one_hot = np.array([bool(statistics) for statistics in profile.level_statistics])
        bin_counts = np.array([max(len(knots) - 1, 0) for knots in profile.knots])
        self._max_sizes = np.stack(
            [
                np.ones_like(bin_counts),
                bin_counts,
                np.bincount(profile.split_columns, minlength=len(bin_counts)),
                np.minimum(bin_counts // 2, _MAX_HARMONIC_COUNT),
                np.minimum(bin_counts, _MAX_QUANTILE_BIN_COUNT),
                self.is_one_hot * np.minimum(self.widths // 2, _MAX_EMBEDDING_DIMENSION),
                self.is_one_hot,
            ]
        ) * np.array([[kind in allowed_kinds] for kind in KINDS])
        if not self._max_sizes.any():
            raise InputError(f"input_kinds has {format_names(allowed_kinds)}, which apply to no column. Add raw.")
        self._max_levels = np.searchsorted(LEVEL_SIZES[:-1], self._max_sizes)

    def decode_levels(self, genes: Mapping[str, str]) -> np.ndarray:
        """Return the matrix of a genome's `inputs`."""
        zeros = "0" * len(self.widths)
        digits = "".join(genes.get(kind, zeros) for kind in KINDS).encode()
        return (np.frombuffer(digits, np.int8) - ord("0")).reshape(len(KINDS), -1)

    def encode_levels(self, levels: np.ndarray) -> dict[str, str]:
        """Return the `inputs` of the nearest valid `levels`, in which at least one column is used."""
        levels = np.minimum(levels, self._max_levels)
        levels = np.where(levels >= _MIN_LEVELS, levels, 0)
        if not levels.any():
            column = np.argmax(self.importances * self._max_levels.any(axis=0))
            kind = np.argmax(self._max_levels[:, column] > 0)
            levels[kind, column] = _MIN_LEVELS[kind, 0]
        digits = (levels + ord("0")).astype(np.int8)
        return {
            kind: row.tobytes().decode() for kind, row, used in zip(KINDS, digits, levels.any(1), strict=True) if used
        }

    def get_sizes(self, levels: np.ndarray) -> np.ndarray:
        """Return the numbers of bins, thresholds, harmonics or dimensions that `levels` stand for."""
        return np.minimum(LEVEL_SIZES[levels], self._max_sizes)

    def count_features(self, levels: np.ndarray) -> np.ndarray:
        """Return the number of network features for each kind and column."""
        counts = self.get_sizes(levels)
        counts[RAW] *= self.widths
        counts[PERIODIC] *= 2
        counts[QUANTILE] = counts[QUANTILE] > 0
        return counts

    def count_parameters(self, levels: np.ndarray) -> int:
        """Return the number of stored knots, thresholds and table entries."""
        sizes = self.get_sizes(levels)
        totals, used_counts = sizes.sum(axis=1), np.count_nonzero(sizes, axis=1)
        knot_count = totals[[PIECEWISE, THRESHOLD, QUANTILE]].sum() + used_counts[[PIECEWISE, QUANTILE]].sum()
        table_size = totals[QUANTILE] + (sizes[EMBEDDING] + sizes[TARGET]) @ self.widths
        return int(knot_count + 2 * used_counts[PERIODIC] + table_size)

    def apply_recipe(self, recipe: InputRecipe) -> np.ndarray:
        """Return the levels that `recipe` gives this table."""
        levels = np.zeros_like(self._max_levels)
        is_used = np.argsort(np.argsort(-self.importances, kind="stable")) < (recipe.columns or len(self.widths))
        for name, columns in ((recipe.number, ~self.is_one_hot), (recipe.category, self.is_one_hot)):
            if name != "none":
                kind = KINDS.index(name)
                is_available = self._max_levels[kind] > 0
                levels[kind, columns & is_available] = _INITIAL_LEVELS[kind] + (kind == EMBEDDING)
                levels[RAW, columns & ~is_available] = 1
        weights = np.sqrt(self.importances) * is_used * (self._max_levels[PIECEWISE] > 0)
        weights *= min(int(np.count_nonzero(weights)), _MAX_FULL_RESOLUTION_COUNT) / (weights.sum() or 1)
        levels[PIECEWISE], levels[PERIODIC] = (
            _find_nearest_levels(size * weights) for size in (recipe.piecewise, recipe.periodic)
        )
        split_columns = self.profile.split_columns[is_used[self.profile.split_columns]][: recipe.thresholds]
        levels[THRESHOLD] = _find_nearest_levels(np.bincount(split_columns, minlength=len(is_used)))
        return levels * is_used

    def sample_levels(self, rng: Generator) -> np.ndarray:
        """Return random levels. The rate at which columns are used, and each kind's rate and level, are drawn first."""
        shape = self._max_levels.shape
        kind_rates = rng.random((len(KINDS), 1)) ** np.where(np.arange(len(KINDS)) == RAW, 0.5, 3)[:, None]
        is_used = (rng.random(shape) < kind_rates) & (rng.random(shape[1]) < rng.random() ** 0.5)
        return is_used * rng.integers(1, 1 + rng.integers(2, 7, (len(KINDS), 1)), shape)

    def mutate_levels(self, levels: np.ndarray, importances: np.ndarray, rng: Generator) -> np.ndarray:
        """Return `levels` with columns added or removed, or with encodings changed.

        `importances` are those measured on the parent. Unimportant columns are removed, and important ones refined.
        """
        levels, is_used = levels.copy(), levels.any(axis=0)
        scores = importances * is_used
        operation = rng.choice(["add", "prune", "refine", "replace", "rescale"], p=[0.2, 0.25, 0.25, 0.2, 0.1])
        if operation == "add" and not is_used.all():
            unused = np.flatnonzero(~is_used)
            priorities = self.importances[unused] * rng.lognormal(0, 1, len(unused))
            for column in unused[np.argsort(-priorities)[: 1 + int(rng.uniform(0, 0.3) * is_used.sum())]]:
                self._add_kind(levels, column, rng)
        elif operation == "prune":
            return self.prune_levels(levels, scores, rng.uniform(0, 0.4), rng)
        elif operation == "rescale":
            return self.rescale_levels(levels, rng)
        else:
            weights = np.sqrt(scores + 1e-9) * is_used
            column = rng.choice(len(weights), p=weights / weights.sum())
            if operation == "replace":
                levels[rng.choice(np.flatnonzero(levels[:, column])), column] = 0
            self._add_kind(levels, column, rng)
        return levels

    def rescale_levels(self, levels: np.ndarray, rng: Generator) -> np.ndarray:
        """Return `levels` with the resolution of one kind raised or lowered, or with the kind added if it is absent."""
        levels, kind = levels.copy(), rng.choice([PIECEWISE, THRESHOLD, PERIODIC])
        if levels[kind].any():
            levels[kind] += rng.choice([-1, 1]) * (levels[kind] > 0)
        else:
            is_important = self.importances >= np.sort(self.importances)[-_MAX_FULL_RESOLUTION_COUNT:][0]
            levels[kind] = _INITIAL_LEVELS[kind] * (levels.any(axis=0) & is_important)
        return levels

    def prune_levels(self, levels: np.ndarray, importances: np.ndarray, fraction: float, rng: Generator) -> np.ndarray:
        """Return `levels` without `fraction` of their features: those of the columns with the least importance each."""
        levels, noise = levels.copy(), rng.lognormal(0, 0.3, len(importances))
        counts = self.count_features(levels)
        target_count = max(min((1 - fraction) * counts.sum(), counts.sum() - 1), 1)
        while (excess := counts.sum() - target_count) > 0:
            totals = counts.sum(axis=0)
            order = np.argsort(np.where(totals > 0, importances * noise / totals.clip(1), np.inf))
            # A wide table's columns are reduced in batches, which keeps the time linear in their number.
            columns = order[: int(np.clip(excess / totals.max() / 2, 1, np.count_nonzero(totals)))]
            kinds = len(KINDS) - 1 - counts[::-1, columns].argmax(axis=0)
            is_reducible = (levels[kinds, columns] > _MIN_LEVELS[kinds, 0]) & (kinds != QUANTILE)
            levels[kinds, columns] = (levels[kinds, columns] - 1) * is_reducible
            # One-hot inputs are many, and their target statistic keeps most of what they tell.
            compressed = columns[(kinds == RAW) & (self._max_levels[TARGET, columns] > 0)]
            levels[TARGET, compressed] = 1
            counts = self.count_features(levels)
        return levels

    def _add_kind(self, levels: np.ndarray, column: int, rng: Generator) -> None:
        """Add a random kind to `column` in place, or raise its level if the column has it."""
        if len(kinds := np.flatnonzero(levels[:, column] < self._max_levels[:, column])):
            kind = rng.choice(kinds)
            levels[kind, column] = levels[kind, column] + 1 if levels[kind, column] else _INITIAL_LEVELS[kind]


def _find_nearest_levels(sizes: np.ndarray) -> np.ndarray:
    return np.searchsorted((LEVEL_SIZES[1:] + LEVEL_SIZES[:-1]) / 2, sizes)
