"""Results do not depend on `torch.set_default_dtype`."""

import numpy as np
import pytest
import torch
from support import make_bar_images, run_small_search

import neuroevo as ne
from neuroevo.kernels.default_dtype import use_default_dtype

X = np.random.default_rng(0).normal(size=(120, 3))


@pytest.mark.parametrize(
    ("data", "trainer"),
    [((X, X[:, 0] + X[:, 1] > 0), "adamw"), (make_bar_images(30, 6), "soap,adam")],
)
def test_search_is_unaffected_by_float64_default_dtype(data, trainer):
    options = {"evaluations": 1, "folds": 0, "trainer": trainer}
    expected = run_small_search(data, **options).pick().predict(data[0])
    with use_default_dtype(torch.float64):
        run = run_small_search(data, **options)
        np.testing.assert_array_equal(run.pick().predict(data[0]), expected)
        assert torch.get_default_dtype() == torch.float64
    assert run.trials()["failure"].isna().all()


def test_generator_is_unaffected_by_float64_default_dtype():
    options = {"evaluations": 2, "effort": 2, "critic_width": 8, "quiet": True}
    expected = ne.gan(X, **options).pick().sample(5, seed=0)
    with use_default_dtype(torch.float64):
        np.testing.assert_array_equal(ne.gan(X, **options).pick().sample(5, seed=0), expected)


def test_evolve_keeps_default_dtype_for_users_code():
    def compute_score(module):
        return module(torch.ones(1, 3)).square().item()

    with use_default_dtype(torch.float64):
        best = ne.evolve(torch.nn.Linear(3, 1), score=compute_score, generations=2, quiet=True).pick()
        assert best.score == compute_score(best.module)
