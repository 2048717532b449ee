"""Scikit-learn estimators whose `fit` runs a pipeline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from neuroevo.api import run
from neuroevo.data.partition import MIN_ROW_COUNT

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor, nn

type _Features = np.ndarray | pd.DataFrame

_DEFAULT_EVALUATION_COUNT = 48
_SHARED_DOCSTRING = """

`fit` holds out validation rows, but no test rows. A DataFrame may contain text, dates and missing values.

Args:
    time: The time budget of `fit`, in seconds or like "10m". With it, a fit is not exactly reproducible.
    evaluations: The evaluation budget. For the "search" pipeline without `time`, the default is 48 candidates.
    pipeline: The name of a bundled pipeline, or a TOML file.
    pick: The model of the Pareto front to keep, as for `Run.pick`.
    where: A constraint on that model, such as "params<=5000".
    workers: The number of worker processes. 0 trains in this process; None starts one per GPU, or else per core.
    settings: Other arguments of `neuroevo.search`. They override those above.
    random_state: The seed, a `RandomState` to draw it from, or None to draw it from numpy's global state.

Attributes:
    front_: The Pareto front of the last fit, as a DataFrame.
    model_: The model that makes the predictions.
"""


class _PipelineEstimator(BaseEstimator):
    """The parameters, input validation and fitting that the classifier and the regressor share."""

    def __init__(
        self,
        *,
        time: str | float | None = None,
        evaluations: int | None = None,
        pipeline: str = "search",
        pick: str = "best",
        where: str | None = None,
        workers: int | None = 0,
        settings: dict[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.time, self.evaluations, self.pipeline, self.pick, self.where = time, evaluations, pipeline, pick, where
        self.workers, self.settings, self.random_state = workers, settings, random_state

    def _fit_pipeline(self, x: _Features, y: np.ndarray | pd.Series, task: Literal["classify", "regress"]) -> Self:
        state = self.random_state
        seed = state if isinstance(state, int) else int(check_random_state(state).randint(2**31))
        default_count = _DEFAULT_EVALUATION_COUNT if self.pipeline == "search" and not self.time else None
        options: dict[str, Any] = {"time": self.time, "evaluations": self.evaluations or default_count, "seed": seed}
        options |= {"workers": self.workers, "quiet": True, "test": "none", "task": task}
        finished_run = run(self.pipeline, (x, y), **options | (self.settings or {}))
        self.front_, self.model_ = finished_run.front(), finished_run.pick(self.pick, self.where)
        # In float32, the last digits of a row's prediction would depend on the other rows of its batch.
        self.model_.module.double().register_forward_pre_hook(_cast_input_to_float64)
        return self

    def _validate_features(self, x: ArrayLike, is_fitting: bool = False) -> _Features:
        """Return `x` after scikit-learn's checks. A DataFrame keeps its text, dates and missing values."""
        if not is_fitting:
            check_is_fitted(self)
        checks = {"ensure_all_finite": "allow-nan", "ensure_min_samples": MIN_ROW_COUNT if is_fitting else 1}
        features = validate_data(self, x, reset=is_fitting, skip_check_array=isinstance(x, pd.DataFrame), **checks)
        if not isinstance(features, pd.DataFrame):
            return features if is_fitting else pd.DataFrame(features, columns=getattr(self, "feature_names_in_", None))
        return features if hasattr(self, "feature_names_in_") else features.set_axis(range(features.shape[1]), axis=1)

    def _validate_targets(self, x: _Features, y: ArrayLike | None, **checks: bool) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return check_X_y(np.zeros((len(x), 1)), y, estimator=self, **checks)[1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.non_deterministic = True, self.time is not None
        return tags


def _cast_input_to_float64(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].double()


class NeuroevoClassifier(ClassifierMixin, _PipelineEstimator):
    __doc__ = "A scikit-learn classifier that searches for a neural network." + _SHARED_DOCSTRING

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Run the pipeline on the rows `X` and their labels `y`, and return this estimator.

        Raises:
            ValueError: The data or a parameter cannot be used. `InputError` is a subclass.
            NoCandidateError: No candidate was trained.
            ClusterError: The workers did not start or were lost, or a GPU failed.
        """
        features = self._validate_features(X, is_fitting=True)
        labels = self._validate_targets(features, y)
        check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        return self._fit_pipeline(features, pd.Series(class_indices, dtype="category"), "classify")

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the probabilities of `classes_` for each row of `X`. Raise NotFittedError before `fit`."""
        features = self._validate_features(X)
        probabilities = np.zeros((len(features), len(self.classes_)))
        probabilities[:, self.model_.labels] = self.model_.probabilities(features)
        return probabilities

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable label for each row of `X`. Raise NotFittedError before `fit`."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]


class NeuroevoRegressor(RegressorMixin, _PipelineEstimator):
    __doc__ = "A scikit-learn regressor that searches for a neural network." + _SHARED_DOCSTRING

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Run the pipeline on the rows `X` and their targets `y`, in one or more columns, and return this estimator.

        Raises:
            ValueError: The data or a parameter cannot be used. `InputError` is a subclass.
            NoCandidateError: No candidate was trained.
            ClusterError: The workers did not start or were lost, or a GPU failed.
        """
        features = self._validate_features(X, is_fitting=True)
        targets = self._validate_targets(features, y, multi_output=True, y_numeric=True)
        self._target_shape = targets.shape[1:]
        return self._fit_pipeline(features, targets.astype(float), "regress")

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return a prediction for each row of `X`, shaped like a row of `y`. Raise NotFittedError before `fit`."""
        features = self._validate_features(X)
        return self.model_.predict(features).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
