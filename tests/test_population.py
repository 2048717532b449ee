"""The population scorers, compared with a forward pass of the module itself."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from neuroevo.kernels import threads
from neuroevo.kernels.layout import trace_dense_stack
from neuroevo.kernels.objective import Examples, FlatObjective
from neuroevo.kernels.scoring import scorers
from neuroevo.kernels.scoring.population import AntitheticPopulation, LowRankPopulation
from neuroevo.kernels.scoring.scorers import BatchedScorer, FusedScorer, LoopedScorer, create_scorer

ACTIVATIONS = [nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.LeakyReLU(), nn.GELU("tanh"), nn.Identity()]
REFERENCE_LOSSES = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "bce": functional.binary_cross_entropy_with_logits,
    "cross-entropy": functional.cross_entropy,
    "error": lambda outputs, y: (outputs.argmax(1) != y).float().mean(),
    functional.huber_loss: functional.huber_loss,
}


def create_objective(module, x, y, loss):
    return FlatObjective(copy.deepcopy(module), Examples(len(x), lambda rows: (x[rows], y[rows])), loss)


def compute_reference_losses(module, population, x, y, loss):
    module, losses = copy.deepcopy(module).eval(), []
    for weights in population[:]:
        nn.utils.vector_to_parameters(weights, module.parameters())
        losses.append(REFERENCE_LOSSES[loss](module(x), y).detach())
    stacked = torch.stack(losses)
    return stacked if isinstance(loss, str) else stacked.double()  # Scorers return a user's loss in float64.


def create_populations(objective, pair_count):
    center, size = objective.weights.clone(), len(objective.weights)
    factors = torch.randn(pair_count, sum(LowRankPopulation.get_noise_sizes(objective.layout, 2))).to(center)
    return [
        center + 0.3 * torch.randn(2 * pair_count - 1, size),
        AntitheticPopulation(center, torch.randn(pair_count, size).to(center), 0.2),
        LowRankPopulation(center, factors, 0.2, objective.layout, 2),
    ]


@given(
    widths=st.lists(st.integers(1, 11), min_size=2, max_size=5),
    activation=st.sampled_from(ACTIVATIONS),
    loss=st.sampled_from(list(REFERENCE_LOSSES)),
    row_count=st.integers(1, 150),
    pair_count=st.integers(1, 5),
    max_block_elements=st.sampled_from([200, 2**21]),
)
def test_every_scorer_matches_reference_losses(widths, activation, loss, row_count, pair_count, max_block_elements):
    torch.manual_seed(0)
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation)]
    module, x = nn.Sequential(*layers[: -1 if row_count % 2 else None]), torch.randn(row_count, widths[0])
    y = (
        torch.randint(widths[-1], (row_count,))
        if loss in ("cross-entropy", "error")
        else torch.rand(row_count, widths[-1])
    )
    objective = create_objective(module, x, y, loss)
    stack_scorers = [
        cls(objective, objective.layout.stack, None, torch.float32) for cls in (FusedScorer, BatchedScorer)
    ]
    for scorer in (*stack_scorers, LoopedScorer(objective, None, torch.float32)):
        scorer.max_block_elements = max_block_elements
        for population in create_populations(objective, pair_count):
            torch.testing.assert_close(
                scorer(population), compute_reference_losses(module, population, x, y, loss), atol=2e-5, rtol=2e-5
            )


MODULE = nn.Sequential(nn.Flatten(), nn.Linear(12, 9), nn.Tanh(), nn.Dropout(), nn.Linear(9, 2))
X, Y = torch.randn(300, 3, 4), torch.randn(300, 2)


def test_low_rank_forward_pass_is_exact():
    objective = create_objective(copy.deepcopy(MODULE).double(), X.double(), Y.double(), "mse")
    population = create_populations(objective, 4)[2]
    expected = compute_reference_losses(objective.module, population, X.double(), Y.double(), "mse")
    torch.testing.assert_close(create_scorer(objective, None, torch.float64)(population), expected, atol=1e-10, rtol=0)


def test_scorers_support_threads_row_subsets_and_bfloat16(monkeypatch):
    monkeypatch.setattr(scorers, "_MIN_MULTIPLY_ADDS_PER_THREAD", 1)
    objective, rows = create_objective(MODULE, X, Y, "mse"), torch.randperm(300)[:70]
    for population in create_populations(objective, 5):
        expected = compute_reference_losses(MODULE, population, X[rows], Y[rows], "mse")
        torch.set_num_threads(3)
        with threads.use_thread_pool():
            torch.testing.assert_close(create_scorer(objective, rows, torch.float32)(population), expected)
        torch.set_num_threads(1)
        for scorer in (create_scorer(objective, rows, torch.bfloat16), LoopedScorer(objective, rows, torch.bfloat16)):
            torch.testing.assert_close(scorer(population), expected, atol=0, rtol=0.02)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_propagates_and_large_pre_activations_saturate(activation):
    module = nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 2))
    objective = create_objective(module, X[:, :, 0], Y, "mse")
    population = torch.randn(2, len(objective.weights)) * 1000
    population[0, 0] = torch.nan
    expected = compute_reference_losses(module, population, X[:, :, 0], Y, "mse")
    torch.testing.assert_close(
        create_scorer(objective, None, torch.float32)(population), expected, equal_nan=True, atol=0, rtol=1e-4
    )


class CustomForward(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(3, 3), nn.Linear(3, 3), forward

    def forward(self, x):
        return self.function(self, x)


def create_hooked_module():
    module = nn.Sequential(nn.Linear(3, 3))
    module[0].register_forward_hook(lambda _, __, out: 2 * out)
    return module


@pytest.mark.parametrize(
    ("module", "activations"),
    [
        (nn.Linear(3, 3), ("identity",)),
        (CustomForward(lambda m, x: m.second(functional.relu(m.first(x))).tanh()), ("relu", "tanh")),
        (CustomForward(lambda m, x: m.second(m.first(x).relu()) + x), None),
        (CustomForward(lambda m, x: m.first(m.second(x))), None),
        (CustomForward(lambda m, x: m.second(m.first(m.first(x)))), None),
        (CustomForward(lambda m, x: m.second(functional.leaky_relu(m.first(x), 0.3))), None),
        (CustomForward(lambda m, x: m.second(functional.gelu(m.first(x), approximate="tanh"))), None),
        (CustomForward(lambda m, x: m.second(m.first(x)) if x.sum() > 0 else x), None),
        (nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.3)), None),
        (nn.Sequential(nn.Linear(3, 3, bias=False)), None),
        (nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3)), None),
        (create_hooked_module(), None),
    ],
)
def test_trace_dense_stack_accepts_only_plain_mlps(module, activations):
    assert getattr(trace_dense_stack(module), "activations", None) == activations


def test_batched_scorer_creates_no_tensors_on_another_device():
    objective = create_objective(copy.deepcopy(MODULE).to("meta"), X.to("meta"), Y.to("meta"), "mse")
    scorer = create_scorer(objective, None, torch.float32)
    center = objective.weights
    assert scorer(AntitheticPopulation(center, center.expand(3, -1))).is_meta


@pytest.mark.gpu
def test_batched_scorer_matches_reference_on_cuda():
    objective = create_objective(copy.deepcopy(MODULE).cuda(), X.cuda(), Y.cuda(), "mse")
    population = torch.randn(9, len(objective.weights))
    actual = create_scorer(objective, None, torch.float32)(population.cuda()).cpu()
    torch.testing.assert_close(actual, compute_reference_losses(MODULE, population, X, Y, "mse"), atol=0, rtol=1e-3)
