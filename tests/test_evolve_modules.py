"""`ne.evolve` with modules that have state, unusual tensors, or tensors on a specific device."""

import collections
import types

import pytest
import torch
from torch import nn

import neuroevo as ne
from neuroevo.core.builtins import REGISTRY

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] * X[:, 1:2]
LABELS = (X[:, 0] > 0).long()


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def run_evolution(module, **options):
    return ne.evolve(module, **{"generations": 3, "quiet": True} | options)


@torch.no_grad()
def compute_mse(module, x=X, y=Y):
    return float((module(x) - y).square().mean())


@torch.no_grad()
def compute_squared_distance(module):
    return float((module.weight - 1).square().sum())


class RecurrentPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.hidden_state = nn.GRUCell(4, 4), nn.Linear(4, 1), None

    def forward(self, x):
        self.hidden_state = self.cell(x, self.hidden_state)
        return self.head(self.hidden_state)


class CallCounter(nn.Linear):
    """Each call adds 1 to later outputs, through the state that `location` names."""

    def __init__(self, location):
        super().__init__(4, 1)
        self.location, self.count, self.tensor, self.list = location, 0, torch.zeros(1), []
        self.deque, self.namespace = collections.deque(), types.SimpleNamespace(count=0)
        self.frozen = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("small", torch.zeros(1))
        self.register_buffer("large", torch.zeros(70_000))

    def forward(self, x):
        offset = self.count + len(self.list) + len(self.deque) + self.namespace.count + getattr(self, "created", 0)
        outputs = super().forward(x) + offset + self.tensor + self.frozen + self.small + self.large[0]
        match self.location:
            case "count" | "created":
                setattr(self, self.location, getattr(self, self.location, 0) + 1)
            case "list" | "deque":
                getattr(self, self.location).append(1)
            case "namespace":
                self.namespace.count += 1
            case "small":
                self.small = self.small + 1
            case "frozen":
                self.frozen.data += 1
            case "tensor" | "large":
                getattr(self, self.location).add_(1)
        return outputs


@pytest.mark.parametrize("options", [{"score": compute_mse}, {"data": (X, Y)}, {"data": (X, Y), "then": {"steps": 3}}])
def test_evolve_isolates_recurrent_state_between_members(options):
    best = run_evolution(RecurrentPolicy(), **options).pick()
    assert best.score == pytest.approx(compute_mse(best.module), rel=1e-4)


@pytest.mark.parametrize(
    "location", ["count", "created", "list", "deque", "namespace", "small", "frozen", "tensor", "large"]
)
def test_evolve_restores_every_kind_of_state(location):
    module = CallCounter(location)
    best = run_evolution(module, score=compute_mse).pick()
    assert best.score == compute_mse(best.module) < compute_mse(module)


@pytest.mark.parametrize("method", ["openai-es", "low-rank-es"])
def test_evolve_accepts_score_with_default_es_settings(method):
    module = nn.Linear(4, 1)
    assert run_evolution(module, score=compute_squared_distance, method=method).pick().score < compute_squared_distance(
        module
    )


def test_es_weight_decay_is_applied_by_optimizer_only():
    """The loss is constant, so only weight decay moves the weights."""

    def get_last_weight(weight_decay):
        weights = []

        def record_weight(module):
            weights.append(module.weight.item())
            return 1.0

        module = nn.Linear(1, 1)
        nn.init.ones_(module.weight)
        run_evolution(
            module, score=record_weight, method="openai-es", sigma=1e-6, population=2, weight_decay=weight_decay
        )
        return min(weights)

    assert get_last_weight(0) == pytest.approx(1, abs=1e-4)
    assert get_last_weight(0.1) == pytest.approx(1 - 2 * 0.01, abs=1e-3)  # Two Adam steps at the default rate.


@pytest.mark.parametrize("method", REGISTRY["optimizer"])
def test_every_optimizer_accepts_float64_scores(method):
    best = run_evolution(nn.Linear(4, 1), data=(X, Y), score=compute_mse, method=method, population=6).pick()
    assert best.score == compute_mse(best.module)


@pytest.mark.parametrize("method", ["sep-cma-es", "pso"])
def test_evolve_converges_when_score_has_large_offset(method):
    def compute_offset_score(module):
        return 1e9 + compute_squared_distance(module)

    run = run_evolution(nn.Linear(4, 1), score=compute_offset_score, method=method, generations=60)
    assert compute_squared_distance(run.pick().module) < 0.01


def test_evolve_converges_when_loss_has_large_offset():
    def compute_offset_loss(outputs, y):
        return 1e9 + (outputs - y).square().mean().item()

    best = run_evolution(nn.Linear(4, 1), data=(X, X[:, :1]), loss=compute_offset_loss, generations=60).pick()
    assert compute_mse(best.module, y=X[:, :1]) < 0.01


def test_evolve_accepts_channels_last_module():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 1)).to(memory_format=torch.channels_last)
    x, y = torch.randn(16, 3, 4, 4), torch.randn(16, 1)
    best = run_evolution(module, data=(x, y), then={"method": "adam", "steps": 3}).pick()
    assert best.score == pytest.approx(compute_mse(best.module, x, y), rel=1e-4)


class GraphConvolution(nn.Linear):
    def __init__(self, adjacency, feature_count=4):
        super().__init__(feature_count, 1)
        self.register_buffer("adjacency", adjacency)

    def forward(self, x):
        return self.adjacency @ super().forward(x)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("convert", [torch.Tensor.to_dense, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_evolve_accepts_module_that_requires_all_rows(convert, tmp_path):
    module = GraphConvolution(convert(torch.eye(len(X)).roll(1, 0)))
    run = run_evolution(module, data=(X, Y), batch_size=16, then={"steps": 3}, out=tmp_path)
    assert run.trials()["failure"].isna().all()
    assert run.pick().score == pytest.approx(compute_mse(ne.load(tmp_path, module).pick().module), rel=1e-4)


@pytest.mark.parametrize(
    "create_module",
    [
        lambda: GraphConvolution(torch.eye(80).roll(1, 0), 5000),
        lambda: nn.Sequential(nn.Linear(5000, 1), nn.BatchNorm1d(1, track_running_stats=False)),
    ],
)
def test_evolve_does_not_chunk_rows_that_depend_on_each_other(create_module):
    """With 5,000 features, independent rows are evaluated in chunks of 64."""
    x, y = torch.randn(80, 5000), torch.randn(80, 1)
    best = run_evolution(create_module(), data=(x, y), population=4, generations=1).pick()
    assert best.score == pytest.approx(compute_mse(best.module, x, y), rel=1e-4)


@pytest.mark.parametrize("loss", ["bce", nn.BCEWithLogitsLoss()])
@pytest.mark.parametrize("y", [X[:, 0].sign(), LABELS + 1])
def test_evolve_rejects_bce_targets_outside_unit_interval(loss, y):
    with pytest.raises(ne.InputError, match="targets from 0 to 1"):
        run_evolution(nn.Linear(4, 1), data=(X, y), loss=loss)


class ScaledLinear(nn.Linear):
    def __init__(self, attribute_device="cpu"):
        super().__init__(4, 1)
        self.scale, self.shifts = torch.full((4,), 2.0, device=attribute_device), [torch.ones(1)]

    def forward(self, x):
        return super().forward(x * self.scale.to(x.device) if x.is_cpu else x * self.scale) + self.shifts[0]


class LstmRegressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 1)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(x.view(-1, 2, 2))[0][:, -1])


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_evolve_moves_class_weights_of_loss(device):
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]))
    run = run_evolution(nn.Linear(4, 2), data=(X, LABELS), loss=loss, device="auto" if device == "cuda" else device)
    assert set(run.trials()["device"]) == {device}
    assert run.pick().score == pytest.approx(loss(run.pick().module(X), LABELS).item(), rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("attribute_device", ["cpu", "cuda"])
def test_evolve_moves_plain_tensor_attributes(attribute_device):
    run = run_evolution(ScaledLinear(attribute_device), data=(X, Y), then={"steps": 3})
    assert set(run.trials()["device"]) == {"cuda"}
    assert run.pick().score == pytest.approx(compute_mse(run.pick().module), rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_auto_device_follows_tensor_in_loss_closure(device):
    row_weights = torch.ones(1, device=device)
    run = run_evolution(
        nn.Linear(4, 1), data=(X, Y), loss=lambda outputs, y: (row_weights * (outputs - y).square()).mean()
    )
    assert set(run.trials()["device"]) == {device}
    assert run.pick().score == pytest.approx(compute_mse(run.pick().module), rel=1e-3)


@pytest.mark.gpu
def test_evolve_runs_on_device_of_module():
    device, seen_devices = torch.device("cuda", torch.cuda.device_count() - 1), set()

    def compute_score(module):
        seen_devices.add(module.weight.device)
        return compute_mse(module, X.to(device), Y.to(device))

    best = run_evolution(nn.Linear(4, 1).to(device), score=compute_score).pick()
    assert best.score == pytest.approx(compute_score(best.module), rel=1e-3)
    assert seen_devices == {device}


@pytest.mark.parametrize("fine_tuner", ["auto", "adam"])
@pytest.mark.parametrize("device", DEVICES)
def test_evolve_fine_tunes_lstm(device, fine_tuner):
    run = run_evolution(LstmRegressor(), data=(X, Y), then={"method": fine_tuner, "steps": 20}, device=device)
    assert run.trials()["failure"].isna().all()
    assert run.pick().score == pytest.approx(compute_mse(run.pick().module), rel=1e-3)
    assert run.pick().score < run.stages()["error_before"].iloc[-1]
