#!/usr/bin/env python3
"""The measurements of NEAT, RSO and the Kalman filters in docs/field.md, on one core.

Usage: benchmark_field.py xor                  20 runs, to compare with the paper's 4,755 evaluations
       benchmark_field.py neat TABLE           evaluations per second against neat-python, which must be installed
       benchmark_field.py cartpole             NEAT with a user-defined score function
       benchmark_field.py rso IMAGES.npz       the time of one perturbation against a full forward pass
       benchmark_field.py coverage TABLE       the fraction of test targets within 1.96 standard deviations
"""

import sys
import tempfile
import time

import numpy as np
import torch

import neuroevo as ne
from neuroevo.core.registry import read_toml
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.data.readers.sources import read_source
from neuroevo.encodings import make_encoding, read_encoding_config
from neuroevo.kernels.objective import Examples, FlatObjective
from neuroevo.methods.rso.optimizer import Rso, RsoConfig

XOR_INPUTS = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
XOR_TARGETS = torch.tensor([[0.0], [1], [1], [0]])


class TaskSolved(BaseException):
    """Ends a run from inside a score function. An `Exception` would only fail the candidate."""


def solve_xor(seed):
    """Return the evaluation count and hidden node count of the first network that solves XOR, or None."""
    evaluation_count = 0

    def compute_score(module):
        nonlocal evaluation_count
        evaluation_count, errors = evaluation_count + 1, (module(XOR_INPUTS) - XOR_TARGETS).abs()
        if errors.max() < 0.5:
            raise TaskSolved(evaluation_count, module.hidden)
        return -((4 - errors.sum()) ** 2)

    torch.manual_seed(seed)
    try:
        ne.evolve(ne.Neat(2, 1, "sigmoid"), score=compute_score, method="neat", generations=300, seed=seed, quiet=True)
    except TaskSolved as solution:
        return solution.args
    return None


def benchmark_xor():
    """Print the success count and cost of 20 runs of NEAT on XOR."""
    counts = np.array([solution for seed in range(20) if (solution := solve_xor(seed))])
    print(f"{len(counts)} of 20 solved; mean evaluations and hidden nodes {counts.mean(0)}, worst {counts.max(0)}")


def benchmark_neat(table_path, generation_count=30):
    """Print the throughput of neuroevo's NEAT and of neat-python on a regression."""
    import neat

    train_split = prepare_data(table_path, None, DataConfig()).task.splits["train"]
    x, y = train_split.x, train_split.y.astype(np.float32)
    rows, population_sizes = list(zip(x.tolist(), y.tolist(), strict=True)), []

    def evaluate_genomes(genomes, config):
        for _, genome in genomes:
            network = neat.nn.FeedForwardNetwork.create(genome, config)
            genome.fitness = -sum((network.activate(row)[0] - target) ** 2 for row, target in rows) / len(rows)
        population_sizes.append(len(genomes))

    with tempfile.NamedTemporaryFile("w") as config_file:
        print(NEAT_PYTHON_CONFIG.format(inputs=x.shape[1]), file=config_file, flush=True)
        components = neat.DefaultGenome, neat.DefaultReproduction, neat.DefaultSpeciesSet, neat.DefaultStagnation
        population, start_time = neat.Population(neat.Config(*components, config_file.name)), time.perf_counter()
    population.run(evaluate_genomes, generation_count)
    reference_rate = sum(population_sizes) / (time.perf_counter() - start_time)
    for count in (1, generation_count):  # The first run loads the compiled kernels.
        start_time = time.perf_counter()
        run = ne.evolve(ne.Neat(x.shape[1], 1), data=(x, y), method="neat", generations=count, quiet=True)
    rate = run.evaluations / (time.perf_counter() - start_time)
    print(f"{rate:,.0f} evaluations a second, against {reference_rate:,.0f}: {rate / reference_rate:.1f}x")


def compute_mean_episode_length(module, episode_seeds=range(3)):
    """Return the mean episode length in CartPole-v1, with `module` as the policy."""
    import gymnasium

    environment, step_count = gymnasium.make("CartPole-v1"), 0
    for seed in episode_seeds:
        (observation, _), end_flags = environment.reset(seed=seed), [False]
        while not any(end_flags):
            observation, _, *end_flags, _ = environment.step(int(module(torch.from_numpy(observation)) > 0))
            step_count += 1
    return step_count / len(episode_seeds)


def benchmark_cartpole():
    """Evolve three CartPole policies, and print their mean episode lengths on held-out seeds."""
    for seed in range(3):
        torch.manual_seed(seed)
        options = {"method": "neat", "population": 50, "generations": 6, "seed": seed, "quiet": True}
        run = ne.evolve(ne.Neat(4, 1), score=lambda module: -compute_mean_episode_length(module, range(5)), **options)
        mean_length, seconds = compute_mean_episode_length(run.pick().module, range(100, 200)), run.status()["seconds"]
        print(f"Seed {seed}: {mean_length:.0f} steps in 100 new episodes; 475 solves it. {seconds:.0f} s")


def benchmark_rso(images_path):
    """Print the time in which RSO evaluates one perturbation, and the time of a full forward pass."""
    task = prepare_data(images_path, None, DataConfig()).task
    x, y = torch.tensor(task.splits["train"].x[::3]) / 128 - 1, torch.tensor(task.splits["train"].y[::3])
    encoding = make_encoding(read_encoding_config("cnn"), task.input_shape, task.output_count)
    for layers in (read_toml("pipeline", "rso")["stage"][0]["image_layers"], [32]):
        module = encoding.build_module(genome := encoding.create_genome(layers, {}))
        objective = FlatObjective(module, Examples(len(x), lambda indices: (x[indices], y[indices])), "cross-entropy")
        optimizer, start_time = Rso(RsoConfig(), objective, 0), time.perf_counter()
        while not optimizer.step_count or optimizer.layer_index or optimizer.unit_index:  # One cycle over all weights.
            optimizer.step()
        perturbation_seconds = (time.perf_counter() - start_time) / (2 * len(optimizer.weights))
        start_time = time.perf_counter()
        for _ in range(20):
            objective.compute_loss(optimizer.weights)
        pass_seconds = (time.perf_counter() - start_time) / 20
        times = f"a trial {perturbation_seconds * 1e6:.0f} us, a pass {pass_seconds * 1e6:.0f}"
        print(f"{encoding.describe(genome)}: {times}: {pass_seconds / perturbation_seconds:.0f}x")


def benchmark_coverage(table_path):
    """Print each Kalman filter's test RMSE, and the coverage of its 95% prediction intervals."""
    table = read_source(table_path)["train"].x
    for name in ("ekf", "ekf-decoupled", "ukf", "enkf", "eki"):
        run = ne.run(name, table_path, time="20s", quiet=True)
        model, test_rows = run.pick(), table.iloc[run.rows("test")]
        residuals, stds = model.predict(test_rows) - test_rows.iloc[:, -1].to_numpy(float), model.deviations(test_rows)
        coverage = (np.abs(residuals) < 1.96 * stds).mean()
        print(f"{name}: RMSE {model.test_error:.2f}, {coverage:.1%} inside; median deviation {np.median(stds):.2f}")


def _format_gene_settings(name, mutate_rate):
    values = {"init_mean": 0, "init_stdev": 1, "max_value": 30, "min_value": -30, "mutate_power": 1}
    values |= {"mutate_rate": mutate_rate, "replace_rate": mutate_rate / 8, "init_type": "gaussian"}
    return "\n".join(f"{name}_{key} = {value}" for key, value in values.items())


NEAT_PYTHON_CONFIG = f"""[NEAT]
fitness_criterion = max
fitness_threshold = 1
no_fitness_termination = True
pop_size = 150
reset_on_extinction = False
[DefaultGenome]
num_inputs = {{inputs}}
num_outputs = 1
num_hidden = 0
feed_forward = True
initial_connection = full_direct
activation_default = sigmoid
activation_options = sigmoid
activation_mutate_rate = 0
aggregation_default = sum
aggregation_options = sum
aggregation_mutate_rate = 0
compatibility_disjoint_coefficient = 1
compatibility_weight_coefficient = 0.4
conn_add_prob = 0.05
conn_delete_prob = 0
node_add_prob = 0.03
node_delete_prob = 0
enabled_default = True
enabled_mutate_rate = 0
enabled_rate_to_true_add = 0
enabled_rate_to_false_add = 0
single_structural_mutation = False
structural_mutation_surer = default
{_format_gene_settings("weight", 0.8)}
{_format_gene_settings("bias", 0.8)}
{_format_gene_settings("response", 0)}
[DefaultSpeciesSet]
compatibility_threshold = 3
[DefaultStagnation]
species_fitness_func = max
max_stagnation = 15
species_elitism = 1
[DefaultReproduction]
elitism = 1
survival_threshold = 0.2
min_species_size = 1
"""

COMMANDS = {
    "xor": benchmark_xor,
    "neat": benchmark_neat,
    "cartpole": benchmark_cartpole,
    "rso": benchmark_rso,
    "coverage": benchmark_coverage,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    COMMANDS[sys.argv[1]](*sys.argv[2:])
