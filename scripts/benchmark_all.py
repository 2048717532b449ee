#!/usr/bin/env python3
"""Measure the time and peak memory of every command, Python entry point and method, against a baseline.

Usage: benchmark_all.py [commands] [python] [methods] [shapes]      by default, all four

The data is synthetic, and nothing was tuned on it. The large input has ten times the rows of the small one. Memory is
the peak of the largest process. Each row of `methods` and `python` runs in a separate process, on one thread.
"""

import os
import sys
import tempfile
import warnings
from functools import cache, partial

import numpy as np
import torch
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from synthetic_inputs import make_images, make_network, make_table, make_tensors
from threadpoolctl import threadpool_limits
from timing import ROW_COUNTS, make_marginal_measurement, make_measurement, measure_subprocess, print_heading, print_row

import neuroevo as ne
from neuroevo.core.builtins import REGISTRY
from neuroevo.core.registry import find_bundled_files, read_toml, resolve_entry
from neuroevo.trainers.one_shot import OneShotTrainer

SEARCH_SETTINGS = {
    "evaluations": 24,
    "effort": 100,
    "finish": 0,
    "stop_early": False,
    "trainer": "adamw",
    "quiet": True,
}
BASELINE_SETUP_CODE = """import sys, pandas as pd, torch
x = torch.tensor(pd.read_csv(sys.argv[1]).to_numpy("float32")[:, :8])
net = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)).eval()
"""


def benchmark_commands():
    """Print the table of CLI commands. In their arguments, {n} is the row count."""

    def time_command(arguments):
        return lambda n: measure_subprocess("-m", "neuroevo", *arguments.format(n=n).split())

    def time_code(code, path="{n}.csv"):
        return lambda n: measure_subprocess("-c", code, path.format(n=n))

    def measure_evolution(output_prefix, n):
        arguments = f"run evolve --data {n}.csv --evaluations 500 --out {output_prefix}{n}"
        return measure_subprocess("-m", "neuroevo", *arguments.split(), NUMBA_CACHE_DIR=f"cache{n}")

    for row_count in ROW_COUNTS:
        make_table(row_count).to_csv(f"{row_count}.csv", index=False)
        make_table(20 * row_count).to_csv(f"new{row_count}.csv", index=False)
    print_heading("Commands")
    step_code = "o = torch.optim.AdamW(net.parameters()); net(x[:256]).sum().backward(); o.step()"
    print_row(
        "search, to its first result",
        time_command("search {n}.csv --evaluations 1 --set finish=0 --set effort=1 --out first{n}"),
        time_code(BASELINE_SETUP_CODE + step_code),
        "pandas, and a step of torch's AdamW",
    )
    print_row("search, 48 candidates", time_command("search {n}.csv --evaluations 48 --set finish=0 --out run{n}"))
    print_row("run elm, 48 candidates", time_command("run elm --data {n}.csv --evaluations 48 --out elm{n}"))
    print_row("run, compiling", partial(measure_evolution, "cold"))
    print_row("run", partial(measure_evolution, "warm"))
    print_row("gan, 4 rounds", time_command("gan {n}.csv --evaluations 4 --set effort=50 --out gan{n}"))
    print_row(
        "sample, 20x the rows", lambda n: time_command(f"sample gan{n} --count {20 * n} --force --out samples.csv")(n)
    )
    baseline = time_code("import sys, pandas; pandas.read_json(sys.argv[1], lines=True)", "run{n}/journal.jsonl")
    for arguments in ("--help", "list", "status run{n}", "front run{n}", "report run{n}", "compare run{n} elm{n}"):
        print_row(arguments.split()[0], time_command(arguments), baseline, "pandas reads the journal")
    export_code = "torch.onnx.export(net, (x[:2],), 'baseline.onnx', dynamic_shapes=({0: 'rows'},))"
    baseline = time_code(BASELINE_SETUP_CODE + export_code)
    print_row("export to ONNX", time_command("export run{n} --force --to {n}.onnx"), baseline, "torch.onnx.export")
    print_row("export to a folder", time_command("export run{n} --force --to export{n}"), baseline, "the same")
    predict_code = "pd.DataFrame(net(x).detach().numpy()).to_csv('baseline.csv')"
    baseline = time_code(BASELINE_SETUP_CODE + predict_code, "new{n}.csv")
    for name, source in (("a run", "run{n}"), ("ONNX", "{n}.onnx")):
        measurement = time_command(f"predict {source} new{{n}}.csv --force --out p.csv")
        print_row(f"predict, {name}, 20x the rows", measurement, baseline, "pandas, torch")
    print_row("certificates", time_command("certificates keys{n}"))


def prepare_baseline_search(row_count):
    """Return a function that trains a search's networks sequentially with scikit-learn, for the same step counts."""
    (x, y), trials = make_tensors(row_count), ne.search(make_table(row_count), **SEARCH_SETTINGS).trials()
    architectures = [[layer.get("width") for layer in genome["layers"]] for genome in trials["genome"]]

    def fit_networks():
        for widths, step_count in zip(architectures, trials["steps"], strict=True):
            indices = torch.arange(256 * step_count) % row_count
            hidden_sizes = [width or widths[0] for width in widths]
            MLPRegressor(hidden_layer_sizes=hidden_sizes, batch_size=256, max_iter=1).fit(x[indices], y[indices, 0])

    return fit_networks


def benchmark_python_api():
    """Print the table of Python entry points. Each `prepare_` function returns the workload to time."""

    def prepare_search(trainer, row_count):
        return partial(ne.search, make_table(row_count), **SEARCH_SETTINGS | {"trainer": trainer})

    def prepare_estimator(row_count):
        return partial(ne.NeuroevoRegressor(settings=SEARCH_SETTINGS).fit, *map(np.asarray, make_tensors(row_count)))

    def prepare_prediction(row_count):
        model = ne.run("train", make_table(500), layers=[64, 64], activation="relu", steps=1, quiet=True).pick()
        return partial(model.predict, make_table(20 * row_count))

    def prepare_baseline_prediction(row_count):
        model = MLPRegressor(hidden_layer_sizes=(64, 64), max_iter=1).fit(*make_tensors(500))
        table = make_table(20 * row_count)
        return lambda: model.predict(table.iloc[:, :8].to_numpy("float32"))

    def prepare_minimization(strategy, row_count):
        space = dict.fromkeys("abcd", ne.Float(0, 1))
        options = {"strategy": strategy, "evaluations": row_count // 100, "quiet": True}
        return lambda: ne.minimize(lambda genes: sum(genes.values()), space, **options)

    def prepare_optuna_study(row_count):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        return lambda: optuna.create_study().optimize(
            lambda trial: sum(trial.suggest_float(name, 0, 1) for name in "abcd"), row_count // 100
        )

    def prepare_gan(row_count):
        return partial(ne.gan, make_table(row_count), evaluations=4, effort=50, quiet=True)

    def prepare_reader(reader, row_count):
        options = {"evaluations": row_count // 2, "strategy": "random", "quiet": True}
        run = ne.minimize(lambda genes: genes["a"], {"a": ne.Float(0, 1)}, **options)
        return lambda: reader(ne.load(run.path))

    print_heading("Python")
    baseline = cache(make_measurement(prepare_baseline_search))
    label = "MLPRegressor on the same networks, for as many steps of Adam"
    for trainer in ("adamw", "auto"):
        print_row(f"search, 24 trials, {trainer}", make_measurement(partial(prepare_search, trainer)), baseline, label)
    print_row("NeuroevoRegressor.fit", make_measurement(prepare_estimator), baseline, label)
    baseline = make_measurement(prepare_baseline_prediction)
    print_row("predict, 20x the rows", make_measurement(prepare_prediction), baseline, "an MLPRegressor of 64x64")
    baseline = make_measurement(prepare_optuna_study)
    for strategy in ("guided", "nsga2"):
        measurement = make_measurement(partial(prepare_minimization, strategy))
        print_row(f"minimize, rows / 100, {strategy}", measurement, baseline, "Optuna's TPE, in memory")
    print_row("gan, 4 rounds", make_measurement(prepare_gan))
    for reader in (ne.Run.front, ne.Run.trials, ne.Run.hypervolume, ne.Run.plot, ne.report):
        print_row(f"{reader.__name__}, rows / 2 trials", make_measurement(partial(prepare_reader, reader)))


def benchmark_iterative_methods():
    """Print the marginal time of an optimizer's evaluation, and of a fine-tuner's step."""

    def prepare_forward_passes(row_count):
        network, (x, y) = make_network().requires_grad_(False), make_tensors(row_count)
        return lambda: [(network(x) - y).square().mean() for _ in range(100)]

    def prepare_backward_passes(row_count):
        network, (x, y) = make_network(), make_tensors(row_count)
        return lambda: [(network(x) - y).square().mean().backward() for _ in range(100)]

    def time_single_pass(prepare_passes):
        return {row_count: (make_measurement(prepare_passes)(row_count)[0] / 100, 0) for row_count in ROW_COUNTS}.get

    def prepare_evolution(name, row_count):
        module, data = ne.Neat(8, 1) if name == "neat" else make_network(), make_tensors(row_count)
        options = {"population": 48} if name in ("deep-ga", "simulated-annealing", "rmhc") else {}
        return lambda steps: ne.evolve(module, data=data, method=name, generations=4 * steps, quiet=True, **options)

    def prepare_fine_tuning(name, row_count):
        options = {"data": make_tensors(row_count), "generations": 1, "quiet": True}
        return lambda steps: ne.evolve(make_network(), then={"method": name, "steps": 2 * steps}, **options)

    def count_evaluations(run: ne.Run):
        return run.evaluations

    def count_steps(run: ne.Run):
        return run.trials()["steps"].sum()

    print_heading("Optimizers, a member")
    baseline = time_single_pass(prepare_forward_passes)
    for name in (*REGISTRY["optimizer"], "neat"):
        measurement = make_marginal_measurement(partial(prepare_evolution, name), count_evaluations)
        print_row(name, measurement, baseline, "a forward pass")
    print_heading("Fine-tuners, a step")
    baseline = time_single_pass(prepare_backward_passes)
    for name in (name for name, entry in REGISTRY["trainer"].items() if entry.factory):
        measurement = make_marginal_measurement(partial(prepare_fine_tuning, name), count_steps)
        print_row(name, measurement, baseline, "a gradient on all rows")


def benchmark_one_shot_trainers():
    """Print the time in which each one-shot trainer fits a network."""

    def prepare_ridge(row_count):
        (x, y), train_count = make_tensors(row_count), row_count * 7 // 10
        hidden_weights = np.random.default_rng(0).normal(size=(8, 500))
        return lambda: Ridge().fit(np.maximum(x.numpy()[:train_count] @ hidden_weights, 0), y[:train_count])

    def prepare_nearest_neighbors(row_count):
        (x, y), train_count = make_tensors(row_count), row_count * 7 // 10
        model = KNeighborsRegressor(50, weights="distance", algorithm="brute")
        return lambda: model.fit(x[:train_count], y[:train_count]).predict(x[: row_count * 3 // 10])

    def prepare_fit(name, network, row_count):
        stages = [{"kind": "network", **network}, {"kind": "train", "method": name}]
        pipeline = name if name == "federated-sparse" else {"stage": stages}
        table = make_table(row_count).eval("y = y > 14") if name == "elm-weighted" else make_table(row_count)
        return partial(ne.run, pipeline, table, evaluations=1, quiet=True)

    print_heading("Fitters, one network")
    for name in (name for name in REGISTRY["trainer"] if issubclass(resolve_entry("trainer", name), OneShotTrainer)):
        if "elm" in name:
            network = {"encoding": "elm", "units": 50 if "swarm" in name else 500}
            baseline, label = make_measurement(prepare_ridge), "Ridge on 500 units"
        elif "pnn" in name:
            network = {"encoding": "pnn", "stored": 10**5}
            baseline, label = make_measurement(prepare_nearest_neighbors), "50 nearest neighbours"
        else:
            network, baseline, label = {"encoding": "lsm"} if name == "readout" else {}, None, ""
        print_row(name, make_measurement(partial(prepare_fit, name, network)), baseline, label)


def benchmark_searches():
    """Print the time of a short search with each strategy, gradient trainer and published pipeline."""

    def prepare_search(row_count, **options):
        return partial(ne.search, make_table(row_count), evaluations=48, effort=10, finish=0, quiet=True, **options)

    def prepare_pipeline(name, row_count):
        options = {"evaluations": 6, "population": 4, "effort": 3, "finish": 0, "limit": "flops<2m", "quiet": True}
        return partial(ne.run, name, make_images(row_count // 4, 12), **options)

    print_heading("Searches, 48 short trials")
    baseline = cache(make_measurement(partial(prepare_search, strategy="random")))
    strategies = sorted(set(REGISTRY["strategy"]) - {"nsga2-bayes"})
    for option, names in (("strategy", strategies), ("trainer", ("soap", "adamw", "auto"))):
        for name in names:
            print_row(name, make_measurement(partial(prepare_search, **{option: name})), baseline, "random search")
    print_heading("Published searches, 6 trials")
    for name in find_bundled_files("pipeline"):
        if "epochs" in (stage := read_toml("pipeline", name)["stage"][0]) or stage.get("encoding") == "hidden-sizes":
            print_row(name, make_measurement(partial(prepare_pipeline, name)))


def benchmark_methods():
    """Print the tables of all registered methods."""
    benchmark_iterative_methods()
    benchmark_one_shot_trainers()
    benchmark_searches()


def benchmark_data_shapes():
    """Print the results of searches on extreme data shapes, with the test error of a logistic regression."""
    print(f"\n{'A 20 s search on':<30}{'seconds':>10}{'MB':>7}{'candidates':>12}{'test error':>12}{'logistic':>10}")
    make_clusters = partial(make_classification, n_clusters_per_class=1, random_state=0)
    cases = {
        "100 rows": lambda: make_clusters(100, 10, n_informative=4, n_classes=3),
        "1,000 columns": lambda: make_clusters(5000, 1000, n_informative=20, n_classes=4),
        "300 classes": lambda: make_clusters(30_000, 30, n_informative=24, n_classes=300, class_sep=1.5),
        "2,000 images of 128 pixels": lambda: make_images(2000, 128),
    }
    for index, (name, make_data) in enumerate(cases.items()):
        x, y = make_data()
        np.savez("shape.npz", x=x, y=y)
        arguments = f"search shape.npz --time 20s --out shape{index}".split()
        seconds, megabytes = measure_subprocess("-m", "neuroevo", *arguments)
        run, x = ne.load(f"shape{index}"), x.reshape(len(x), -1) / x.std()
        train_indices, test_indices = run.rows("train"), run.rows("test")
        baseline = LogisticRegression(max_iter=50).fit(x[train_indices], y[train_indices])
        errors = f"{run.pick().test_error:12.3f}{1 - baseline.score(x[test_indices], y[test_indices]):10.3f}"
        print(f"{name:<30}{seconds:10.1f}{megabytes:7.0f}{run.evaluations:12}{errors}", flush=True)


SECTIONS = {
    "commands": benchmark_commands,
    "python": benchmark_python_api,
    "methods": benchmark_methods,
    "shapes": benchmark_data_shapes,
}


def main():
    """Run the sections that the command line names, in a temporary directory."""
    if not set(sys.argv[1:]) <= set(SECTIONS):
        sys.exit(__doc__)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        os.chdir(directory)
        # A warm-up, so that forked processes inherit the imported libraries and the compiled kernels.
        fine_tuning = {"method": "adam", "steps": 1}
        ne.evolve(make_network(), data=make_tensors(100), generations=2, then=fine_tuning, quiet=True)
        ne.search(make_table(200), evaluations=30, effort=1, quiet=True)
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name]()


if __name__ == "__main__":
    main()
