#!/usr/bin/env python3
"""The measurements in docs/gan.md.

Usage: benchmark_gan.py step                                  a generation of three mutations, against a reference
       benchmark_gan.py compare SECONDS SEEDS DATA [NAME...]  the default against e-gan and standard GANs, at equal time
       benchmark_gan.py modes SECONDS SEEDS                   the default on all cores, on Gaussian mixtures
       benchmark_gan.py classes RUN FASHION                   the samples' class distribution, by boosted trees
       benchmark_gan.py table RUN TABLE TARGET                a random forest trained on samples, and one on real rows
       benchmark_gan.py wins RUN FILE.png                     a plot of the selected mutations over time
"""

import sys
import time

import numpy as np
import pandas as pd

import neuroevo as ne


def benchmark_step():
    """Print the median time of one E-GAN generation, against the reference implementation."""
    import torch
    from straightforward_egan import evolve_reference_generator

    from neuroevo.encodings import read_encoding_config
    from neuroevo.generative.config import GanConfig
    from neuroevo.generative.egan import EGan
    from neuroevo.generative.encoding import GeneratorEncoding
    from neuroevo.generative.modules import build_discriminator

    torch.set_num_threads(1)
    config = GanConfig(select_every=1)
    cases = (("mlp", (2,), 200, False), ("cnn", (1, 28, 28), 10, False), ("cnn, bfloat16", (1, 28, 28), 10, True))
    for name, shape, repeat_count, use_bfloat16 in cases:
        encoding_config = read_encoding_config(f"generator-{name[:3]}")
        encoding = GeneratorEncoding(encoding_config, shape, [], 10**4, {"latent": "normal"})
        generator = encoding.build_module(encoding.get_initial_genomes()[-1])
        discriminator = build_discriminator(shape, config.critic_width)

        def sample_real(count, shape=shape):
            return torch.randn(count, *shape)

        optimizer = torch.optim.Adam(generator.parameters())
        island = EGan(generator, discriminator, sample_real, config, None, use_bfloat16)
        durations = []
        for _ in range(repeat_count):
            start_time = time.perf_counter()
            generator, optimizer, _ = evolve_reference_generator(
                generator, optimizer, discriminator, sample_real, config
            )
            reference_end_time = time.perf_counter()
            island.evolve_generators(1e-3)
            durations.append((reference_end_time - start_time, time.perf_counter() - reference_end_time))
        reference_ms, actual_ms = 1000 * np.median(durations, axis=0)
        print(f"{name}: {actual_ms:.1f} ms, against {reference_ms:.1f} ms: {actual_ms / reference_ms:.2f}")


def get_method_options(has_images):
    """Return the arguments of `ne.run` for each compared method, by name."""
    genes = {"layers": [64, 32] if has_images else [128] * 3, "latent": "normal", "noise": 64 if has_images else 2}
    genes |= {"rate": 1e-3, "critic_rate": 1e-3, "penalty": 0.0}
    single_island = {"pipeline": "gan", "islands": 1, "genes": genes}
    paper_settings = {"genes": genes | {"rate": 2e-4, "critic_rate": 2e-4}, "gamma": 0.004, "critic_steps": 3}
    return {
        "default": {"pipeline": "gan"},
        "e-gan": {"pipeline": "e-gan", **(paper_settings if has_images else {})},
        **{loss: single_island | {"mutations": loss} for loss in ("heuristic", "minimax", "least-squares")},
        "penalised": single_island | {"mutations": "heuristic", "genes": genes | {"penalty": 0.1}, "penalise_every": 1},
    }


def compare_methods(seconds, seed_count, data, *names):
    """Print each method's test scores on one core. Runs are interleaved, so that varying load affects all equally."""
    import torch

    torch.set_num_threads(1)
    rows = [
        {"method": name, **ne.run(data=data, time=seconds, seed=seed, quiet=True, **options).pick().test_scores}
        for seed in range(int(seed_count))
        for name, options in get_method_options(":" not in data).items()
        if name in names or not names
    ]
    print(pd.DataFrame(rows).groupby("method", sort=False).agg(["min", "median", "max"]).round(3).T.to_string())


def benchmark_mode_coverage(seconds, seed_count):
    """Print the number of covered modes and the fraction of high-quality samples, for each mixture and seed."""
    for name in ("grid25", "ring8"):
        for seed in range(int(seed_count)):
            scores = ne.gan(f"example:{name}", time=seconds, seed=seed, workers=None, quiet=True).pick().test_scores
            print(f"{name}, seed {seed}: {scores['modes']:.0f} modes, {scores['high_quality']:.1%}", flush=True)


def print_class_distribution(run_directory, fashion_directory):
    """Print the fraction of generated images that a classifier assigns to each Fashion-MNIST class."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    from neuroevo.data.readers.sources import read_source

    def downsample_images(images):
        return images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(len(images), -1)

    test_split = read_source(fashion_directory)["test"]  # The generator was not trained on these images.
    classifier = HistGradientBoostingClassifier(max_iter=40, random_state=0)
    classifier.fit(downsample_images(test_split.x), test_split.y)
    labels = classifier.predict(downsample_images(ne.load(run_directory).pick().sample(5000, seed=0)))
    print("Share of each class:", np.bincount(labels, minlength=10) / len(labels))


def benchmark_synthetic_table(run_directory, table_path, target):
    """Print the accuracy on real test rows of a random forest trained on real rows, and of one trained on samples."""
    from sklearn.ensemble import RandomForestClassifier

    run, real_rows = ne.load(run_directory), pd.read_csv(table_path)
    samples = run.pick().sample(2000, seed=0)
    combined = pd.concat([real_rows[list(samples)], samples], keys=["real", "synthetic"])
    x, y = pd.get_dummies(combined.drop(columns=target)).astype(float), combined[target]
    train_keys, test_keys = ([("real", index) for index in run.rows(split)] for split in ("train", "test"))
    for name, keys in (("real rows", train_keys), ("samples", "synthetic")):
        forest = RandomForestClassifier(random_state=0).fit(x.loc[keys], y.loc[keys])
        accuracy = forest.score(x.loc[test_keys], y.loc[test_keys])
        print(f"Trained on {name}: {accuracy:.1%} of {len(test_keys)} test rows")


def plot_selected_mutations(run_directory, output_path):
    """Plot the fraction of steps in which each mutation was selected, over the run's time."""
    trials = ne.load(run_directory).trials().set_index("ended_at").sort_index()
    fractions = trials.filter(like="won_").rename(columns=lambda name: name.removeprefix("won_"))
    axes = fractions[fractions.sum(axis=1) > 0].plot.area(xlabel="seconds", ylabel="share of steps", figsize=(7, 2.6))
    axes.figure.savefig(output_path, bbox_inches="tight", dpi=90)


COMMANDS = {
    "step": benchmark_step,
    "compare": compare_methods,
    "modes": benchmark_mode_coverage,
    "classes": print_class_distribution,
    "table": benchmark_synthetic_table,
    "wins": plot_selected_mutations,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    COMMANDS[sys.argv[1]](*sys.argv[2:])
