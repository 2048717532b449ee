"""The scikit-learn estimators."""

import pytest
from sklearn.datasets import load_diabetes
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import make_orders_table

import neuroevo as ne

SMALL_BUDGET = {"evaluations": 1, "settings": {"effort": 40, "folds": 0, "finish": 0}}


@pytest.mark.parametrize("estimator_class", [ne.NeuroevoClassifier, ne.NeuroevoRegressor])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_estimator_passes_scikit_learn_checks(estimator_class):
    results = check_estimator(estimator_class(**SMALL_BUDGET), on_fail=None)
    assert {result["check_name"]: str(result["exception"]) for result in results if result["status"] == "failed"} == {}


@pytest.mark.slow
def test_cross_validation_works_in_a_pipeline_and_on_raw_columns():
    pipeline = make_pipeline(StandardScaler(), ne.NeuroevoRegressor(**SMALL_BUDGET))
    assert cross_val_score(pipeline, *load_diabetes(return_X_y=True), cv=3).mean() > 0.35
    table = make_orders_table()
    assert cross_val_score(ne.NeuroevoClassifier(evaluations=1), table.iloc[:, :-1], table["grade"], cv=3).mean() > 0.75
