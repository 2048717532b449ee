"""Constraints such as `params<=5000`, and the parser for --limit and --where."""

import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError, make_unknown_name_error

_COMPARISONS: dict[str, Callable[[Any, float], Any]] = {
    "<=": operator.le,
    "<": operator.lt,
    ">=": operator.ge,
    ">": operator.gt,
    "==": operator.eq,
}
_SUFFIX_MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}
_CONSTRAINT_PATTERN = re.compile(r"(\w+)\s*(<=|>=|==|<|>)\s*([-+]?[\d_.]+(?:e[-+]?\d+)?)([kmg%]?)", re.IGNORECASE)
# A comma before a digit is not a separator, so "5,000" is rejected instead of being split.
_SEPARATOR_PATTERN = re.compile(r",(?!\d)|\band\b|&+", re.IGNORECASE)


@dataclass(frozen=True)
class Constraint:
    """A comparison of a named quantity with a bound."""

    name: str
    comparison: str
    bound: float

    def is_satisfied(self, values: Mapping[str, float]) -> bool:
        """Return whether `values` has the quantity and it satisfies the comparison."""
        value = values.get(self.name)
        return value is not None and _COMPARISONS[self.comparison](value, self.bound)

    def compute_mask(self, values: np.ndarray) -> np.ndarray:
        """Return whether each element of `values` satisfies the comparison."""
        return _COMPARISONS[self.comparison](values, self.bound)

    def compute_excess(self, predictions: np.ndarray) -> np.ndarray:
        """Return the distance of each row's mean from the bound, relative to the bound."""
        return abs(predictions.mean(axis=1) - self.bound) / (abs(self.bound) or 1)

    def compute_violation(self, values: Mapping[str, float]) -> float:
        """Return 0 if satisfied, else the distance from the bound. It is relative, so violations can be summed."""
        if self.is_satisfied(values):
            return 0.0
        return max(abs(values[self.name] - self.bound) / (abs(self.bound) or 1), 1e-9)

    def __str__(self) -> str:
        return f"{self.name}{self.comparison}{self.bound!r}".removesuffix(".0")


def parse_constraints(texts: str | Iterable[str], names: Collection[str] | None) -> tuple[Constraint, ...]:
    """Parse constraints that are separated by commas, `and` or `&`.

    Quantities are matched to `names` case-insensitively. If `names` is None, any quantity is accepted as written.
    """
    joined = texts if isinstance(texts, str) else " and ".join(texts)
    return tuple(_parse_constraint(text.strip(), names) for text in _SEPARATOR_PATTERN.split(joined) if text.strip())


def _parse_constraint(text: str, names: Collection[str] | None) -> Constraint:
    syntax_error = InputError(f"Cannot read the condition {text!r}. Write it like 'params<=5000'.")
    match = _CONSTRAINT_PATTERN.fullmatch(text)
    if not match:
        raise syntax_error
    name, comparison, number, suffix = match.groups()
    try:
        bound = float(number) / 100 if suffix == "%" else float(number) * _SUFFIX_MULTIPLIERS[suffix.lower()]
    except ValueError:
        raise syntax_error from None
    if not math.isfinite(bound):
        raise syntax_error
    if names is None or name in names:
        return Constraint(name, comparison, bound)
    names_by_spelling = {f"{prefix}{known}".lower(): known for prefix in ("val_", "") for known in names}
    if "accuracy" in name.lower() and name.lower() not in names_by_spelling and "error" in names_by_spelling:
        raise InputError("Accuracy is given as its error: for 93% or more, write 'error<=7%'.")
    if name.lower() not in names_by_spelling:
        raise make_unknown_name_error("quantity", name, names)
    return Constraint(names_by_spelling[name.lower()], comparison, bound)
