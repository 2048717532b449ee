"""Captured functions read no device value on the host. On CUDA, such a read would synchronize and fail the capture."""

import pytest
import torch
from support import make_bar_images, make_orders_table, run_small_search
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from neuroevo.kernels.cuda_graphs import EagerRunner
from neuroevo.kernels.objective import Examples, FlatObjective
from neuroevo.kernels.scoring.scorers import create_capturable_scorer
from neuroevo.optimizers.es import OpenAiEs
from neuroevo.optimizers.pso import ParticleSwarm
from neuroevo.trainers import gradient_loop
from neuroevo.trainers.captured_evolution import CapturedGenerations

_SYNCHRONIZING_METHODS = {"tolist", "numpy", "cpu", "__array__"}
#: `lift_fresh` creates a tensor from host values.
_SYNCHRONIZING_OPERATORS = {
    *("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "equal", "lift_fresh"),
    "_linalg_check_errors",
}


class SimulatedCuda(TorchFunctionMode):
    """Makes CPU tensors take the code's CUDA branches, and records the methods that would copy them to the host."""

    def __init__(self, synchronizations):
        super().__init__()
        self.synchronizations = synchronizations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _SYNCHRONIZING_METHODS:
            self.synchronizations.append(name)
        return name == "is_cuda" if name in ("is_cuda", "is_cpu") else function(*args, **kwargs or {})


class OperatorRecorder(TorchDispatchMode):
    """Records the operators whose result or shape the host would have to wait for."""

    def __init__(self, synchronizations):
        super().__init__()
        self.synchronizations = synchronizations

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        has_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in _SYNCHRONIZING_OPERATORS or has_mask:
            self.synchronizations.append(name)
        return function(*args, **kwargs or {})


class RecordingRunner(EagerRunner):
    """Records the synchronizations of each function's second call, which is the one that `GraphRunner` captures."""

    def __init__(self):
        self.called_names, self.synchronizations_by_name = set(), {}

    def run_function(self, function, *arguments):
        name, arguments = function.__name__, list(map(torch.as_tensor, arguments))
        if name in self.called_names and name not in self.synchronizations_by_name:
            synchronizations = self.synchronizations_by_name[name] = []
            with SimulatedCuda(synchronizations), OperatorRecorder(synchronizations):
                function(*arguments)
        else:
            self.called_names.add(name)
            function(*arguments)


def test_recorder_detects_synchronizations():
    def read_values(values):
        return values.tolist(), values[values > 0], bool(values[0]), values.is_cuda or values.nonzero()

    runner = RecordingRunner()
    for _ in range(2):
        runner.run_function(read_values, torch.ones(2))
    assert runner.synchronizations_by_name == {"read_values": ["tolist", "index", "_local_scalar_dense"]}


@pytest.mark.parametrize(
    ("data", "genes"),
    [(make_orders_table(), {}), (make_bar_images(), {"augment": ["shift+flip"]})],
    ids=["table", "images"],
)
@pytest.mark.filterwarnings("ignore:The best model is no better than a constant")
def test_training_step_does_not_synchronize(data, genes, monkeypatch):
    runner = RecordingRunner()
    monkeypatch.setattr(gradient_loop, "EagerRunner", lambda: runner)
    run_small_search(data, evaluations=1, effort=5, finish=0, genes=genes, device="cpu")
    assert len(runner.synchronizations_by_name) >= 4
    assert not any(runner.synchronizations_by_name.values()), runner.synchronizations_by_name


@pytest.mark.parametrize("optimizer_type", [ParticleSwarm, OpenAiEs])
@pytest.mark.parametrize("is_cnn", [False, True], ids=["mlp", "cnn"])
@torch.no_grad()
def test_captured_generation_does_not_synchronize(optimizer_type, is_cnn):
    torch.manual_seed(0)
    x, y = torch.randn(20, 1, 4, 4), torch.randint(3, (20,))
    convolutions = [torch.nn.Conv2d(1, 4, 3), torch.nn.ReLU()] if is_cnn else []
    module = torch.nn.Sequential(*convolutions, torch.nn.Flatten(), torch.nn.Linear(16, 3))
    objective = FlatObjective(module, Examples(20, lambda rows: (x[rows], y[rows])), "cross-entropy")
    with SimulatedCuda([]):
        scorer, runner = create_capturable_scorer(objective, torch.float32), RecordingRunner()
    optimizer = optimizer_type(optimizer_type.config_type(population=6), objective.weights, 0)
    captured = CapturedGenerations(optimizer, scorer, runner, objective.weights, torch.inf)
    for _ in range(2):
        captured.advance_generations(1)
    assert runner.synchronizations_by_name == {"_run_generation": []}
