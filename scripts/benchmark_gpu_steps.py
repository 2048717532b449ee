#!/usr/bin/env python3
"""Measure training steps per second on the networks that a search proposed, against a plain PyTorch loop.

Usage: benchmark_gpu_steps.py RUN [cuda|cpu] [STEP_COUNT]     RUN is a classification search whose data has not moved
"""

import json
import math
import sys
import time

import numpy as np
import torch

import neuroevo as ne
from neuroevo.core.records import Job, Trial
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.encodings import make_encoding
from neuroevo.problems.base import WorkerContext
from neuroevo.problems.supervised_evaluator import SupervisedEvaluator
from neuroevo.trainers.factory import make_trainer

REFERENCE_NETWORK_COUNT, REFERENCE_WARMUP_STEP_COUNT, REFERENCE_STEP_COUNT = 12, 5, 40


def measure_reference_rate(encoding, genomes, task, device):
    """Return the steps per second of torch's AdamW on one network at a time, after a warm-up."""
    x, y = torch.rand(4096, *task.input_shape, device=device), torch.randint(task.class_count, (4096,), device=device)
    seconds = 0.0
    for genome in genomes:
        module = encoding.build_module(genome).to(device)
        optimizer = torch.optim.AdamW(module.parameters())
        for step_count in (REFERENCE_WARMUP_STEP_COUNT, REFERENCE_STEP_COUNT):
            start_time = time.perf_counter()
            for indices in torch.randint(len(y), (step_count, genome["batch"]), device=device):
                optimizer.zero_grad()
                (loss := torch.nn.functional.cross_entropy(module(x[indices]), y[indices])).backward()
                optimizer.step()
            loss.item()
        seconds += time.perf_counter() - start_time
    return len(genomes) * REFERENCE_STEP_COUNT / seconds


def main(run_directory, device="cuda", step_count="1200"):
    """Train one job of randomly chosen networks twice: the first time includes cuDNN's planning."""
    run = ne.load(run_directory)
    task = prepare_data(*run.manifest["sources"], DataConfig.parse(run.settings["data"])).task
    encoding = make_encoding(run.manifest["encoding"], task.input_shape, task.output_count)
    trainer = make_trainer("soap", {}, encoding, task, "search")
    trainer.plan_for_device(device)
    genomes = list({json.dumps(genome): genome for genome in run.trials()["genome"]}.values())
    genomes = [genomes[i] for i in np.random.default_rng(0).permutation(len(genomes))[: trainer.proposal_batch_size]]
    evaluator = SupervisedEvaluator(task, encoding, WorkerContext({0: trainer.train}, 0, device))
    job = Job(tuple(Trial(i, i, genome, "", {}) for i, genome in enumerate(genomes)), int(step_count), 1.0)
    for label in ("first job", "second job"):
        start_time = time.perf_counter()
        results = evaluator.run_job(job, {}, math.inf)
        rate = sum(result.steps for result, _ in results) / (time.perf_counter() - start_time)
        print(f"{len(genomes)} networks, {label}: {rate:,.0f} steps per second", flush=True)
    reference_rate = measure_reference_rate(encoding, genomes[:REFERENCE_NETWORK_COUNT], task, device)
    print(f"plain PyTorch: {reference_rate:,.0f} steps per second; {rate / reference_rate:.1f}x")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
