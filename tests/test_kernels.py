"""The training kernels, compared with autograd, torch.optim and closed-form solutions."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from neuroevo.core.registry import read_toml
from neuroevo.data.task import ChannelNormalization
from neuroevo.encodings import make_encoding
from neuroevo.kernels.device_data import DeviceData
from neuroevo.kernels.training.autograd import AutogradModel
from neuroevo.kernels.training.batched_mlp import BatchedMlp
from neuroevo.kernels.training.soap import BETAS, EPSILON, SoapOptimizer
from neuroevo.trainers.gradient_loop import create_mlp_spec

CPU = torch.device("cpu")


def create_networks(name, shape, output_count, count, **genes):
    """Return `count` small random modules of the encoding `name`, and their genomes. `genes` overrides genes."""
    torch.manual_seed(0)
    encoding, rng = make_encoding(read_toml("encoding", name), shape, output_count), np.random.default_rng(1)
    genomes = ({**encoding.sample(rng), "norm": "none", "dropout": 0.0, "rate": 0.002, **genes} for _ in range(500))
    genomes = [genome for genome in genomes if genome["layers"] and encoding.cost(genome)["params"] < 3000][:count]
    modules = [encoding.build_module(genome) for genome in genomes]
    for parameter in (parameter for module in modules for parameter in module.parameters()):
        torch.nn.init.normal_(parameter, std=0.3)
    return modules, genomes


def create_batches(shape, output_count, count=4):
    """Return one random batch, repeated `count` times. One output means regression."""
    return [
        (torch.randn(32, *shape), torch.randint(output_count, (32,)) if output_count > 1 else torch.randn(32))
    ] * count


def train_with_torch_adamw(module, genome, batches):
    groups = [
        {"params": [p for p in module.parameters() if (p.ndim > 1) == is_matrix], "weight_decay": decay}
        for is_matrix, decay in ((True, genome["weight_decay"]), (False, 0))
    ]
    optimizer = torch.optim.AdamW(groups, genome["rate"], BETAS, EPSILON)
    for x, y in batches:
        optimizer.zero_grad()
        if y.is_floating_point():
            (functional.mse_loss(module(x)[:, 0], y) / 2).backward()
        else:
            functional.cross_entropy(module(x), y, label_smoothing=genome["smoothing"]).backward()
        optimizer.step()
    return module


def train_model(model, batches):
    for x, y in batches:
        model.compute_gradients(x, y)
        model.optimizer.step(1.0)
    model.update_modules()


@pytest.mark.parametrize("output_count", [1, 4])
def test_batched_mlp_with_mixed_architectures_matches_torch_adamw(output_count):
    modules, genomes = create_networks("mlp", (5,), output_count, 16)
    assert len({genome["activation"] for genome in genomes}) == 4
    assert any(layer["kind"] == "skip" for genome in genomes for layer in genome["layers"])
    batches = create_batches((5,), output_count)
    expected = [
        train_with_torch_adamw(copy.deepcopy(m), genome, batches) for m, genome in zip(modules, genomes, strict=True)
    ]
    train_model(BatchedMlp(list(map(create_mlp_spec, modules, genomes)), 32, 0, torch.float32), batches)
    for module, reference in zip(modules, expected, strict=True):
        torch.testing.assert_close(module.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


def test_autograd_model_matches_torch_adamw():
    batches = create_batches((2, 6, 6), 4)
    for module, genome in zip(*create_networks("cnn", (2, 6, 6), 4, 4, activation="silu"), strict=True):
        reference = train_with_torch_adamw(copy.deepcopy(module), genome, batches)
        train_model(
            AutogradModel(module, genome["rate"], genome["weight_decay"], genome["smoothing"], 0, torch.float32),
            batches,
        )
        torch.testing.assert_close(module(batches[0][0]), reference(batches[0][0]), atol=2e-3, rtol=0)


def test_batched_mlp_dropout_gradient_matches_finite_difference():
    [module], [genome] = create_networks("mlp", (5,), 1, 1, dropout=0.3, activation="tanh")
    [(x, y)] = create_batches((5,), 1, 1)

    def compute_shifted_loss(shift):
        torch.manual_seed(1)
        batched_mlp = BatchedMlp([create_mlp_spec(module, genome)], 32, 0, torch.float32)
        batched_mlp.optimizer.weights[0][0, 0, 0] += shift
        batched_mlp.compute_gradients(x, y)
        return batched_mlp, float((batched_mlp._pre_activations[-1] - y).square().mean() / 2)

    finite_difference = (compute_shifted_loss(0.01)[1] - compute_shifted_loss(-0.01)[1]) / 0.02
    assert compute_shifted_loss(0)[0].optimizer.gradients[0][0, 0, 0].item() == pytest.approx(
        finite_difference, rel=0.02, abs=2e-5
    )


def test_padding_stays_zero_under_soap():
    modules, genomes = create_networks("mlp", (5,), 4, 8)
    batched_mlp = BatchedMlp(list(map(create_mlp_spec, modules, genomes)), 32, 320, torch.float32)
    train_model(batched_mlp, create_batches((5,), 4, 45))
    for weights, learning_rates in zip(
        batched_mlp.optimizer.weights, batched_mlp.optimizer.learning_rates, strict=True
    ):
        assert not weights[learning_rates == 0].any()


def test_soap_solves_ill_conditioned_least_squares_where_adam_stalls():
    torch.manual_seed(0)
    x = torch.randn(200, 8) * torch.logspace(0, -2, 8) @ torch.linalg.qr(torch.randn(8, 8)).Q
    y = x @ torch.randn(8, 3) + 0.01 * torch.randn(200, 3)
    expected = torch.linalg.lstsq(x, y).solution.T

    def compute_relative_error(max_precondition_dim):
        optimizer = SoapOptimizer([(1, 3, 8)], max_precondition_dim, CPU)
        optimizer.learning_rates[0].fill_(0.05)
        for step in range(300):
            optimizer.gradients[0][0] = (optimizer.weights[0][0] @ x.T - y.T) @ x / 200
            optimizer.step(1 - step / 300)
        return (optimizer.weights[0][0] - expected).norm() / expected.norm()

    assert compute_relative_error(320) < 0.01 < 0.1 < compute_relative_error(0)


def test_bfloat16_gradients_are_close_to_float32_gradients():
    modules, genomes = create_networks("mlp", (5,), 4, 4, activation="silu")
    batched_mlps = [
        BatchedMlp(list(map(create_mlp_spec, modules, genomes)), 32, 0, dtype)
        for dtype in (torch.float32, torch.bfloat16)
    ]
    [(x, y)] = create_batches((5,), 4, 1)
    for batched_mlp in batched_mlps:
        batched_mlp.compute_gradients(x, y)
    for expected, actual in zip(*(batched_mlp.optimizer.gradients for batched_mlp in batched_mlps), strict=True):
        assert (expected - actual).norm() < 0.05 * expected.norm()


def test_batches_are_normalized_and_augmentation_only_moves_pixels():
    images = np.zeros((16, 1, 8, 8), np.uint8)
    images[:, 0, 3, 2] = 12
    inputs = DeviceData(images, ChannelNormalization((2.0,), (5.0,)), CPU)
    torch.testing.assert_close(inputs.get_batch(torch.arange(16)), (torch.tensor(images) - 2.0) / 5)
    _, _, rows, columns = (inputs.get_batch(torch.arange(16), "shift+flip") == 2).nonzero().T
    assert len(rows) == 16
    assert set(rows.tolist()) <= {2, 3, 4}
    assert (columns > 3).sum() == 8


def test_training_creates_no_tensors_on_another_device():
    """Like CUDA tensors, meta tensors raise an error when combined with CPU tensors."""
    meta = torch.device("meta")
    y = torch.zeros(32, dtype=torch.int64, device=meta)
    modules, genomes = create_networks("mlp", (5,), 4, 4, dropout=0.1)
    batched_mlp = BatchedMlp(
        [create_mlp_spec(m.to(meta), g) for m, g in zip(modules, genomes, strict=True)], 32, 320, torch.float32
    )
    train_model(batched_mlp, [(torch.zeros(32, 5, device=meta), y)] * 2)
    images = DeviceData(np.zeros((32, 2, 6, 6), np.uint8), ChannelNormalization((0.0, 0.0), (1.0, 1.0)), meta)
    [module], _ = create_networks("cnn", (2, 6, 6), 4, 1)
    autograd_model = AutogradModel(module.to(meta), 0.01, 0.1, 0.1, 320, torch.float32)
    train_model(autograd_model, [(images.get_batch(y, "shift+flip"), y)] * 2)
    assert all(weights.is_meta for weights in batched_mlp.optimizer.weights + autograd_model.optimizer.weights)


def test_microbatches_give_the_full_batch_gradient():
    module, x, y = torch.nn.Linear(5, 3), torch.randn(31, 5), torch.randint(3, (31,))
    models = [AutogradModel(copy.deepcopy(module), 0.1, 0, 0, 0, torch.float32, count) for count in (1, 4)]
    for model in models:
        model.compute_gradients(x, y)
    torch.testing.assert_close(*(model.optimizer.gradients for model in models))
