#!/usr/bin/env python3
"""Time a training step of neuroevo against a reference PyTorch loop on the same networks, on one thread or one GPU.

Usage: benchmark_training.py [cpu|cuda]
"""

import math
import sys
import time
from functools import partial

import numpy as np
import torch

from neuroevo.core.records import Job, Trial
from neuroevo.core.registry import read_toml
from neuroevo.data.task import ChannelNormalization, Split, SupervisedTask
from neuroevo.encodings import make_encoding
from neuroevo.problems.base import WorkerContext
from neuroevo.problems.supervised_evaluator import SupervisedEvaluator
from neuroevo.trainers.factory import make_trainer

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cpu"
ROW_COUNT, CLASS_COUNT = 4096, 10


def make_mlp_architectures(widths):
    """Return the layers of one MLP for each width, with two hidden layers."""
    return [[{"kind": "dense", "width": width}] * 2 for width in widths]


def make_cnn_layers(width):
    """Return three blocks of convolution and pooling, with `width` channels in the first and twice as many after."""

    def make_block(channel_count):
        return [{"kind": "conv", "width": channel_count, "kernel": 3, "stride": 1}, {"kind": "pool", "mode": "max"}]

    return make_block(width) + make_block(2 * width) + make_block(2 * width)


# name: encoding name, input shape, architectures, step count
CASES = {
    "16 MLPs, 4 to 19 wide": ("mlp", (12,), make_mlp_architectures(range(4, 20)), 400),
    "8 MLPs, 24 to 80 wide": ("mlp", (12,), make_mlp_architectures(range(24, 88, 8)), 400),
    "1 MLP, 256 wide": ("mlp", (12,), make_mlp_architectures([256]), 400),
    "1 CNN, 8 to 16 maps": ("cnn", (1, 28, 28), [make_cnn_layers(8)], 80),
    "1 CNN, 32 to 64 maps": ("cnn", (3, 32, 32), [make_cnn_layers(32)], 40),
}


def train_reference(task, encoding, genomes, step_count):
    """Train the networks sequentially with torch's AdamW."""
    x, y = (torch.tensor(array, device=DEVICE) for array in (task.splits["train"].x, task.splits["train"].y))
    for genome in genomes:
        module = encoding.build_module(genome).to(DEVICE)
        optimizer = torch.optim.AdamW(module.parameters(), genome["rate"])
        for indices in torch.randint(ROW_COUNT, (step_count, genome["batch"]), device=DEVICE):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(module(x[indices]), y[indices])
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for the device.


def train_with_neuroevo(trainer_name, task, encoding, genomes, step_count):
    """Train the networks as a search's worker does, with one job for each group that the trainer forms."""
    trainer = make_trainer(trainer_name, {}, encoding, task, "search")
    evaluator = SupervisedEvaluator(task, encoding, WorkerContext({0: trainer.train}, 0, DEVICE))
    for indices in trainer.group_genomes(genomes):
        job = Job(tuple(Trial(index, index, genomes[index], "", {}) for index in indices), step_count, 0)
        for result, _ in evaluator.run_job(job, {}, math.inf):
            assert not result.failure, result.failure


def measure_step_milliseconds(train_networks, encoding_name, input_shape, architectures, step_count):
    """Return the time of one step of all the networks on random data, after a warm-up."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(ROW_COUNT, *input_shape)).astype("float32"), rng.integers(CLASS_COUNT, size=ROW_COUNT)
    normalization = ChannelNormalization((0.0,) * input_shape[0], (1.0,) * input_shape[0])
    splits = {"train": Split(x, y), "val": Split(x[:64], y[:64])}
    task = SupervisedTask(splits, CLASS_COUNT, normalization=normalization)
    encoding = make_encoding(read_toml("encoding", encoding_name), input_shape, CLASS_COUNT)
    genomes = [{**encoding.get_initial_genomes()[0], "layers": layers, "rate": 0.004} for layers in architectures]
    train_networks(task, encoding, genomes, 5)
    start_time = time.perf_counter()
    train_networks(task, encoding, genomes, step_count)
    return (time.perf_counter() - start_time) / step_count * 1000


def main():
    """Print each case's step time and speedup for each trainer."""
    torch.set_num_threads(1)
    # The reference runs first, since neuroevo's allocator settings persist for the rest of the process.
    trainers = {"plain AdamW": train_reference}
    trainers |= {name: partial(train_with_neuroevo, name) for name in ("adamw", "soap")}
    columns = [[measure_step_milliseconds(trainer, *case) for case in CASES.values()] for trainer in trainers.values()]
    print(f"{'ms a step':<24}" + "".join(f"{name:>20}" for name in trainers))
    for name, row in zip(CASES, zip(*columns, strict=True), strict=True):
        print(f"{name:<24}" + "".join(f"{f'{value:.2f} ({row[0] / value:.1f}x)':>20}" for value in row))


if __name__ == "__main__":
    main()
