"""The operators and replacement schemes of the genetic algorithm, and NSGA-II on weights."""

import numpy as np
import pytest
import torch
from optimizer_support import OPTIMUM, ORIGIN, compute_sphere, create_optimizer, iterate_asks, run_asks

from neuroevo.core.operators import select_by_roulette
from neuroevo.kernels.layout import DenseStack, ParameterLayout
from neuroevo.optimizers.base import compute_inverse_fitness
from neuroevo.optimizers.operators import can_mate, decode_binary, encode_binary, remove_dead_neurons


@pytest.mark.parametrize(
    ("name", "replaced_count"), [("ga-generational", 10), ("ga-steady-state", 2), ("ga-elitist", 9)]
)
def test_scheme_replaces_expected_number_of_parents(name, replaced_count):
    optimizer = create_optimizer(name, population=10)
    run_asks(optimizer, 1)
    for _ in range(20):
        previous_parents, previous_best_loss = optimizer.archive.clone(), optimizer.archive_losses.min()
        run_asks(optimizer, 1)
        assert len(optimizer.archive) == 10
        assert (optimizer.archive != previous_parents).any(1).sum() == replaced_count
        assert replaced_count == 10 or optimizer.archive_losses.min() <= previous_best_loss


def test_seed_chain_decodes_to_bit_equal_individual():
    optimizer = create_optimizer("deep-ga", population=12, parents=3)
    run_asks(optimizer, 9)
    chains = optimizer.archive_seed_chains
    assert torch.stack([optimizer.decode_seed_chain(chain) for chain in chains]).equal(optimizer.archive)
    assert max(map(len, chains)) <= 9


def test_binary_coding_rounds_to_evenly_spaced_levels():
    coding = (ORIGIN - 5, ORIGIN + 3, 8)
    assert decode_binary(torch.zeros(10), *coding).equal(ORIGIN - 5)
    assert decode_binary(torch.full((10,), 255), *coding).equal(ORIGIN + 3)
    assert (decode_binary(encode_binary(OPTIMUM, *coding), *coding) - OPTIMUM).abs().max() <= 8 / 255 / 2
    codes = (run_asks(create_optimizer("binary-coding", bits=4, radius=1, mutation_rate=0.05)) + 1) / 2 * 15
    torch.testing.assert_close(codes, codes.round())


def test_roulette_selects_in_proportion_to_inverse_loss():
    fitness = compute_inverse_fitness(torch.tensor([1.0, 2, 4])).tolist()
    frequencies = np.bincount(select_by_roulette(fitness, 20_000, np.random.default_rng(0))) / 20_000
    assert frequencies == pytest.approx([4 / 7, 2 / 7, 1 / 7], abs=0.01)


@pytest.mark.parametrize("kind", ["one-point", "two-point", "uniform", "arithmetic", "two-point-arithmetic"])
def test_crossover_preserves_sum_of_parents(kind):
    pairs = torch.stack([torch.zeros(200, 10), torch.ones(200, 10)], 1).double()
    create_optimizer("ga", crossover=kind)._cross_pairs(pairs, torch.ones(200, dtype=torch.bool))
    torch.testing.assert_close(pairs.sum(1), torch.ones(200, 10).double())
    children = pairs[:, 0]
    assert children.any()
    assert "arithmetic" in kind or children.equal(children.round())
    if "point" in kind:  # One contiguous range of genes changes, all by the same fraction.
        assert (torch.nn.functional.pad(children, (1, 1)).diff() != 0).sum(1).max() == 2


@pytest.mark.parametrize("selection", ["tournament", "roulette", "rank", "best"])
@pytest.mark.parametrize("mutation", ["gaussian", "single-gene", "uniform", "boundary", "reverse"])
def test_every_operator_improves_loss_within_search_box(selection, mutation):
    points = run_asks(
        create_optimizer("ga", selection=selection, mutation=mutation, mutation_rate=0.05, radius=0.85), 30
    )
    assert points.abs().max() <= 0.85
    assert compute_sphere(points).min() < 0.7 * compute_sphere(points[:50]).min()


def test_mating_threshold_prevents_crossover_of_similar_parents():
    assert not can_mate(ORIGIN, (torch.arange(10) < 3).double(), 0.5)
    assert can_mate(ORIGIN, (torch.arange(10) < 4).double(), 0.5)
    optimizer = create_optimizer("ga-reverse", spread=1e-9)
    run_asks(optimizer, 1)
    assert not optimizer._select_pairs(20)[1].any()


def test_reverse_mutation_always_improves_linear_loss_in_one_or_two_evaluations():
    optimizer = create_optimizer("ga", mutation="reverse", scheme="generational", population=40, radius=100)
    _, child_losses, forward_losses, reverse_losses = (
        losses for _, losses in iterate_asks(optimizer, 4, lambda points: points @ OPTIMUM)
    )
    assert (optimizer.phase, optimizer.generation, len(forward_losses)) == (0, 2, 40)
    assert len(reverse_losses) == (forward_losses >= child_losses).sum()
    assert (optimizer.offspring_losses < child_losses).all()


def test_removing_dead_neurons_preserves_outputs():
    layout = ParameterLayout(
        ((4, 3), (4,), (3, 4), (3,), (2, 3), (2,)), DenseStack((3, 4, 3, 2), ("sigmoid", "tanh", "identity"))
    )
    population, x = torch.randn(2, 39, dtype=torch.float64), torch.randn(3, 7, dtype=torch.float64)
    w1, b1, w2, b2, w3, b3 = layout.split_parameters(population)
    w1[:, 0], w3[:, :, 1] = 0, 0

    def compute_outputs():
        return w3 @ (w2 @ (w1 @ x + b1[..., None]).sigmoid() + b2[..., None]).tanh() + b3[..., None]

    expected = compute_outputs()
    remove_dead_neurons(population, layout)
    torch.testing.assert_close(compute_outputs(), expected, atol=1e-12, rtol=0)
    assert not w2[:, :, 0].any()
    assert not w2[:, 1].any()


def test_filter_crossover_exchanges_complete_units():
    layout = ParameterLayout(((4, 2, 3, 3), (4,), (3, 8), (3,)))
    pairs = torch.stack([torch.zeros(50, 103), torch.ones(50, 103)], 1)
    optimizer = create_optimizer("filter-genes", torch.zeros(103), layout=layout)
    optimizer._cross_pairs(pairs, torch.ones(50, dtype=torch.bool))
    filters, filter_biases, units, unit_biases = layout.split_parameters(pairs[:, 0])
    assert (filters.flatten(2) == filter_biases[..., None]).all()
    assert (units == unit_biases[..., None]).all()
    assert 0.3 < filters.mean() < 0.7


def test_nsga2_finds_front_of_loss_against_connection_count():
    optimizer = create_optimizer("nsga2", OPTIMUM + 0.1, keep=11)
    run_asks(optimizer, 150)
    front = optimizer.archive[optimizer.select_front_rows()]
    assert len(front) >= 8
    for individual in front:  # The best solution with k connections keeps the k largest.
        expected_loss = OPTIMUM.square().sort().values[: int((individual == 0).sum())].sum().item()
        assert compute_sphere(individual[None]).item() == pytest.approx(expected_loss, abs=0.06)
