"""Pytest configuration, and the fixtures that several test files share."""

import gc
import os
import warnings

import pytest
import torch
from distributed import Client, LocalCluster
from hypothesis import settings
from support import LOOPBACK_CLUSTER_OPTIONS, SMALL_MLP, make_injection_table, make_orders_table, run_small_search

from neuroevo.cli.main import main

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection traverses the objects of torch and the other libraries.


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def client():
    """Two workers with Dask's default settings. Starting them for each test would take most of the suite's time."""
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK_CLUSTER_OPTIONS) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def orders_csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "shop.csv"
    make_orders_table().to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def injection_run(tmp_path_factory):
    return run_small_search(
        make_injection_table(), effort=30, folds=0, out=tmp_path_factory.mktemp("runs") / "injection"
    )


@pytest.fixture
def command(monkeypatch, capsys):
    """A function that runs the command line in this process, to avoid importing torch again, and returns its output."""

    def run_command(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["neuroevo", *map(str, arguments)])
        monkeypatch.setattr("neuroevo.core.signals.install_handlers", lambda: None)
        monkeypatch.setattr("warnings.formatwarning", warnings.formatwarning)
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output

    return run_command


@pytest.fixture(scope="session")
def small_mlp(tmp_path_factory):
    path = tmp_path_factory.mktemp("encodings") / "small.toml"
    path.write_text(SMALL_MLP)
    return path


@pytest.fixture(scope="session")
def orders_run(orders_csv, tmp_path_factory):
    """A finished run, for tests that only read."""
    return run_small_search(orders_csv, evaluations=24, effort=10, out=tmp_path_factory.mktemp("runs") / "shop")
