"""NEAT and HyperNEAT: the forward pass, the genetic operators, and evolution on small problems."""

import numpy as np
import pytest
import torch
from benchmark_field import XOR_INPUTS, XOR_TARGETS, TaskSolved, compute_mean_episode_length, solve_xor
from hypothesis import given
from hypothesis import strategies as st

import neuroevo as ne
from neuroevo.methods.neat.links import FIRST_OUTPUT_ID, create_minimal_keys, unpack_keys
from neuroevo.methods.neat.population import Genes, NeatConfig, NeatPopulation
from neuroevo.methods.neat.trainer import create_compiled_graph

ACTIVATION_FUNCTIONS = [lambda s: 1 / (1 + np.exp(-4.9 * s)), np.sin, lambda s: np.exp(-s * s), abs, lambda s: s]


def create_population(seed=0, input_count=3, output_count=2, **settings) -> NeatPopulation:
    keys = create_minimal_keys(input_count, output_count)
    initial_genes = Genes(keys, np.ones(len(keys), np.float32), np.ones(len(keys), bool))
    return NeatPopulation(NeatConfig(**{"population": 8} | settings), initial_genes, input_count, output_count, seed)


def evolve_randomly(population: NeatPopulation, generation_count=12) -> NeatPopulation:
    for _ in range(generation_count):
        population.tell(population.rng.random(len(population.genomes)))
    return population


@given(st.integers(0, 999))
def test_kernel_and_module_match_a_recursive_reference(seed):
    population = evolve_randomly(create_population(seed, add_node=0.4, add_link=0.5, sigma=0.5))
    keys, weights = population.genomes[-1].get_enabled_links()
    x, (sources, targets) = population.rng.normal(size=(5, 3)).astype(np.float32), unpack_keys(keys)
    assert (sources < targets).all() and (np.diff(keys) > 0).all() and len(population.genomes) == 8

    def evaluate_node(node):
        if node <= 3:
            return x[:, node] if node < 3 else np.ones(5)
        is_incoming = targets == node
        total = sum(
            (w * evaluate_node(source) for source, w in zip(sources[is_incoming], weights[is_incoming], strict=True)),
            np.zeros(5),
        )
        return total if node >= FIRST_OUTPUT_ID else ACTIVATION_FUNCTIONS[node % 5](total)

    (module := ne.Neat(3, 2, activations="mixed")).set_links(keys, weights)
    for network in (module, create_compiled_graph(module, keys, weights)):
        expected = np.column_stack([evaluate_node(FIRST_OUTPUT_ID), evaluate_node(FIRST_OUTPUT_ID + 1)])
        np.testing.assert_allclose(network(torch.tensor(x)).detach(), expected, atol=2e-4, rtol=1e-4)


def test_node_mutation_innovation_number_crossover_and_distance():
    population = create_population(input_count=0, output_count=1)
    initial_genes = population.genomes[0]._replace(weights=np.float32([7]))
    split = population.add_node(initial_genes)
    assert split.get_enabled_links()[1].tolist() == [1, 7]
    assert population.add_node(initial_genes).keys.tolist() == split.keys.tolist()
    assert population.compute_distance(population.genomes[0], split) == pytest.approx(2 + 0.4 * 6)
    assert population.cross_genomes(initial_genes, split).keys.tolist() == initial_genes.keys.tolist()
    assert np.mean([population.cross_genomes(initial_genes, split).enabled[0] for _ in range(2000)]) == pytest.approx(
        0.25, abs=0.03
    )


def test_restored_population_evolves_identically():
    uninterrupted, resumed = evolve_randomly(create_population(add_node=0.3)), create_population(1, add_node=0.3)
    resumed.load_state_dict(uninterrupted.state_dict())
    assert [str(genes) for genes in evolve_randomly(uninterrupted).genomes] == [
        str(genes) for genes in evolve_randomly(resumed).genomes
    ]


@pytest.mark.slow
def test_xor_is_solved_with_a_hidden_node():
    evaluation_count, hidden_count = solve_xor(0)
    assert evaluation_count < 20_000 and hidden_count >= 1


def test_score_is_the_same_on_workers_and_fine_tuning_improves_it(client):
    def evolve_network(**options):
        torch.manual_seed(0)
        settings = {"method": "neat", "population": 12, "generations": 4, "add_node": 0.5, "quiet": True}
        return ne.evolve(ne.Neat(2, 1), **settings, **options).pick()

    def compute_score(module, x=XOR_INPUTS, y=XOR_TARGETS):
        return (module(x) - y).square().mean()

    in_process = evolve_network(score=compute_score)
    assert (
        in_process.score
        == evolve_network(score=compute_score, client=client).score
        == compute_score(in_process.module).item()
    )
    assert in_process.params == len(in_process.module.weight) > 3
    tuned = evolve_network(data=(XOR_INPUTS, XOR_TARGETS), then="l-bfgs")
    assert tuned.score < in_process.score
    assert tuned.params == len(tuned.module.weight) > 3


def test_non_finite_score_is_never_selected():
    scores = iter([5, 4, -np.inf, np.nan, np.inf, 3])
    run = ne.evolve(ne.Neat(2, 1), score=lambda _: next(scores), method="neat", population=5, generations=1, quiet=True)
    assert run.pick().score == 3


@pytest.mark.slow
def test_cartpole_is_solved():
    def compute_score(module):
        if (steps := compute_mean_episode_length(module, [0])) == 500:
            raise TaskSolved
        return -steps

    torch.manual_seed(0)
    with pytest.raises(TaskSolved):
        ne.evolve(ne.Neat(4, 1), score=compute_score, method="neat", population=50, generations=20, quiet=True)


def test_hyperneat_substrate_is_consistent_across_resolutions():
    module = ne.HyperNeat((1, 5, 5), 3)
    module.set_links(*evolve_randomly(create_population(0, 4, 3, add_node=0.4)).genomes[-1].get_enabled_links())
    coarse, fine = (
        module.generate_substrate(module.evaluate_graph, side, side)[0].view(side, side, -1) for side in (5, 9)
    )
    torch.testing.assert_close(fine[::2, ::2], coarse)
    assert 0 < coarse.abs().max() <= 3
    assert module(torch.ones(2, 1, 5, 5)).shape == module(torch.ones(2, 1, 9, 9)).shape == (2, 3)
    assert ne.HyperNeat((1, 99, 99), 30).get_costs()["params"] == ne.HyperNeat((1, 5, 5), 3).get_costs()["params"]
