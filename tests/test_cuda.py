"""Graph capture and concurrent groups against eager training, and the handling of GPU failures."""

import copy

import numpy as np
import pytest
import torch
from support import make_bar_images, make_orders_table, run_small_search
from test_kernels import create_networks
from torch import nn

import neuroevo as ne
from neuroevo.core.registry import read_toml
from neuroevo.data.task import ChannelNormalization
from neuroevo.encodings import make_encoding
from neuroevo.engine import devices
from neuroevo.kernels import hardware
from neuroevo.kernels.cuda_graphs import EagerRunner, GraphRunner
from neuroevo.kernels.device_data import DeviceData, compute_outputs
from neuroevo.kernels.training.autograd import AutogradModel
from neuroevo.kernels.training.batched_mlp import BatchedMlp
from neuroevo.kernels.training.soap import SoapOptimizer, orthonormalize_by_cholesky
from neuroevo.trainers.gradient import AdamWTrainer
from neuroevo.trainers.gradient_loop import create_mlp_spec

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class TensorArgumentRunner(EagerRunner):
    """Passes arguments as GraphRunner does, without CUDA."""

    def run_function(self, function, *arguments):
        function(*map(torch.as_tensor, arguments))


def train_with_runner(model, runner, x, y, step_count):
    """Train `model` on a fixed sequence of batches through `runner`, and return its weights."""

    def compute_gradients(indices):
        model.compute_gradients(x[indices], y[indices])

    with runner.select_stream():
        for step in range(step_count):
            runner.run_function(compute_gradients, (torch.arange(32, device=x.device) + 7 * step) % len(x))
            model.optimizer.step(1 - step / step_count, runner)
    runner.close()
    return model.optimizer.weights


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("encoding", "shape"), [("mlp", (7,)), ("cnn", (1, 8, 8))])
def test_captured_steps_match_eager_steps(device, encoding, shape, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    device = torch.device(device)
    modules, genomes = create_networks(encoding, shape, 3, 4)
    x, y = torch.randn(100, *shape).to(device), torch.randint(3, (100,)).to(device)

    def train_copies(create_runner, max_precondition_dim):
        copies = [copy.deepcopy(module).to(device) for module in modules]
        if encoding == "mlp":
            model = BatchedMlp(list(map(create_mlp_spec, copies, genomes)), 32, max_precondition_dim, torch.float32)
        else:
            model = AutogradModel(copies[0], 0.002, 0.1, 0.1, max_precondition_dim, torch.float32)
        return train_with_runner(model, create_runner(), x, y, 45)

    create_runner = (lambda: GraphRunner(device, 0)) if device.type == "cuda" else TensorArgumentRunner
    torch.testing.assert_close(train_copies(create_runner, 0), train_copies(EagerRunner, 0), atol=1e-4, rtol=1e-3)
    # SOAP amplifies rounding in the null space of its statistics, so equal arithmetic is needed to compare it.
    torch.testing.assert_close(
        train_copies(create_runner, 320), train_copies(TensorArgumentRunner, 320), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("device", DEVICES)
def test_cholesky_qr_matches_householder_qr(device):
    generator = torch.Generator().manual_seed(0)
    low_rank = torch.randn(5, 40, 3, generator=generator, dtype=torch.float64)
    statistics = low_rank @ low_rank.mT
    matrices = statistics / statistics.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1) + 1e-5 * torch.eye(40)
    q, r = np.linalg.qr(matrices.numpy())
    expected = q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None]
    np.testing.assert_allclose(orthonormalize_by_cholesky(matrices.to(device)).cpu(), expected, atol=1e-4)


@pytest.mark.gpu
def test_soap_solves_ill_conditioned_least_squares_on_cuda():
    torch.manual_seed(0)
    device = torch.device("cuda")
    x = (torch.randn(200, 8) * torch.logspace(0, -1.5, 8) @ torch.linalg.qr(torch.randn(8, 8)).Q).to(device)
    expected = torch.randn(3, 8).to(device)
    optimizer = SoapOptimizer([(1, 3, 8)], 320, device)
    optimizer.learning_rates[0].fill_(0.05)
    for step in range(300):
        optimizer.gradients[0][0] = (optimizer.weights[0][0] - expected) @ x.T @ x / 200
        optimizer.step(1 - step / 300)
    assert (optimizer.weights[0][0] - expected).norm() / expected.norm() < 0.01


@pytest.mark.parametrize("data", [make_orders_table(), make_bar_images()], ids=["table", "images"])
def test_jobs_planned_for_cuda_train_every_group(data, monkeypatch):
    plan_for_device = AdamWTrainer.plan_for_device
    monkeypatch.setattr(AdamWTrainer, "plan_for_device", lambda self, _: plan_for_device(self, "cuda"))
    trials = run_small_search(data, evaluations=5, effort=12, finish=0, stop_early=False, device="cpu").trials()
    assert trials["steps"].tolist() == [12] * 5
    assert trials["ended_at"].nunique() == 1


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", ["cnn", "evocnn"])
def test_reported_test_error_on_cuda_equals_cpu_prediction(encoding):
    x, y = make_bar_images()
    noisy_x = x + np.random.default_rng(0).normal(0, 2 * x.std(), x.shape)
    run = run_small_search(
        (noisy_x, y), test=(noisy_x[:50] + 1e-3, y[:50]), encoding=encoding, device="cuda:0", effort=30
    )
    assert run.trials()["failure"].isna().all()
    model = run.pick("best")
    assert np.mean(model.predict(noisy_x[:50] + 1e-3) != y[:50]) == pytest.approx(model.test_error)


@pytest.mark.parametrize("device", DEVICES)
def test_scoring_does_not_use_tf32(device):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten()), torch.randn(32, 64, 8, 8)
    precisions = []
    expected = copy.deepcopy(module).double()(x.double()).detach()
    module.register_forward_hook(lambda *_: precisions.append(torch.backends.cudnn.conv.fp32_precision))
    actual = compute_outputs(
        module.to(device), DeviceData(x.numpy(), ChannelNormalization([0.0], [1.0]), torch.device(device))
    )
    np.testing.assert_allclose(actual, expected, atol=2e-5)
    assert (precisions, torch.backends.cudnn.conv.fp32_precision) == (["ieee"], "tf32")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["evocnn", "ippso"])
def test_average_pool_gradients_match_cpu(device, name):
    encoding, rng = make_encoding(read_toml("encoding", name), (3, 12, 12), 2), np.random.default_rng(0)
    modules = [encoding.build_module(encoding.sample(rng)) for _ in range(8)]
    blocks = [
        block
        for module in modules
        for block in module.nodes.values()
        if any(type(layer) is nn.AvgPool2d for layer in block.children())
    ]
    assert blocks
    for block in blocks:
        x = torch.randn(2, 3, 12, 12, requires_grad=True)
        device_x = x.detach().to(device, memory_format=torch.channels_last).requires_grad_()
        [expected], [actual] = (torch.autograd.grad(block(v).square().sum(), v) for v in (x, device_x))
        torch.testing.assert_close(actual.cpu(), expected)
        assert block[-1].padding == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_unusable_gpu_falls_back_to_cpu_under_auto(monkeypatch):
    monkeypatch.setattr(devices, "count_gpus", lambda: 1)
    with pytest.warns(UserWarning, match="Using the CPU, because the GPU is unusable"):
        assert set(run_small_search(make_bar_images(), evaluations=2).trials()["device"]) == {"cpu"}
    with pytest.raises(ne.InputError, match="--device cuda was given, but the GPU is unusable"):
        run_small_search(make_bar_images(), device="cuda")
    assert devices.find_gpu_fault_in_subprocess("0")


@pytest.mark.gpu
def test_odd_widths_train_on_cuda():
    """Parameters that share a buffer must be aligned for cuDNN."""
    images = np.random.default_rng(0).integers(0, 255, (400, 28, 28), dtype=np.uint8)
    trials = run_small_search((images, np.arange(400) % 10), evaluations=24, device="cuda", finish=0).trials()
    assert trials["failure"].isna().all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_worker_with_listed_but_unusable_gpu_selects_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(UserWarning, match="Using the CPU"):
        assert hardware.select_device("auto") == torch.device("cpu")


def test_device_index_selects_one_visible_gpu(monkeypatch):
    monkeypatch.setattr(devices, "count_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert devices.get_visible_gpus("cuda:1") == ["5"]
    with pytest.raises(ne.InputError, match="last CUDA device is cuda:1"):
        devices.get_visible_gpus("cuda:2")


def test_library_errors_are_classified_by_device_state(monkeypatch):
    def fail_to_synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    assert hardware.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"))
    error = RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")
    assert not hardware.is_device_fault(error)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", fail_to_synchronize)
    assert hardware.is_device_fault(error)
