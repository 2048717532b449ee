"""Input genes: their features against closed forms, exact costs, batched gradients, and weight inheritance."""

import copy
import json

import numpy as np
import pytest
import torch
from test_cuda import DEVICES, TensorArgumentRunner, train_with_runner
from test_synchronization import RecordingRunner
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from neuroevo.core.errors import InputError
from neuroevo.core.records import SMOOTH_LOSS, TRAINING_LOSS, TrialResult
from neuroevo.data.table_profile import TableProfile, compute_level_statistics
from neuroevo.data.task import Split, SupervisedTask
from neuroevo.encodings import make_encoding, read_encoding_config
from neuroevo.kernels.cuda_graphs import EagerRunner, GraphRunner
from neuroevo.kernels.training.batched_mlp import BatchedMlp
from neuroevo.trainers.gradient_loop import create_mlp_spec

HOUR_COLUMN, CATEGORY_COLUMN, LEVEL_COUNT = 2, 3, 6


def make_task(row_count=600, class_count=0):
    """Return a task of two normal columns, the hour of the day, and a one-hot category."""
    rng = np.random.default_rng(0)
    levels, hours = rng.integers(LEVEL_COUNT, size=row_count), rng.integers(24, size=row_count)
    x = np.column_stack([rng.normal(size=(row_count, 2)), hours, np.eye(LEVEL_COUNT)[levels]]).astype("f")
    y = np.exp(2 * (x[:, 0] > 0.5) + 0.2 * levels + 0.3 * np.sin(hours) + 0.1 * x[:, 1])
    split = Split(x, (y > np.median(y)).astype(int) if class_count else ((y - y.mean()) / y.std()).astype("f"))
    columns = {"column_widths": (1, 1, 1, LEVEL_COUNT), "categorical_columns": frozenset({CATEGORY_COLUMN})}
    return SupervisedTask({"train": split, "val": split}, class_count, y.std(), target_mean=y.mean(), **columns)


def create_encoding(task):
    config = read_encoding_config("tabular") | {"profile": TableProfile.fit(task), "classes": task.class_count}
    encoding = make_encoding(config, task.input_shape, task.output_count)
    encoding.sample_rows = task.splits["train"].x
    return encoding


TASK = make_task()
X = torch.tensor(TASK.splits["train"].x)


@pytest.fixture(scope="module")
def encoding():
    return create_encoding(TASK)


def create_genome(encoding, inputs, layers=(8,), **genes):
    return encoding.repair_inputs({**encoding.create_genome(layers, {}), "inputs": inputs, **genes})


def compute_features(encoding, **inputs):
    return encoding.build_module(create_genome(encoding, inputs)).inputs(X).detach().numpy()


def test_first_split_is_the_threshold_that_generated_the_target(encoding):
    assert compute_features(encoding, threshold="1000")[:, 0].tolist() == (X[:, 0] > 0.5).tolist()
    assert np.argmax(encoding.profile.importances) == 0


def test_piecewise_features_sum_to_the_interpolated_quantile(encoding):
    edges = np.quantile(X[:, 1], np.linspace(0, 1, 9), method="inverted_cdf")
    expected = np.interp(X[:, 1], edges, np.arange(9))
    np.testing.assert_allclose(compute_features(encoding, piecewise="0500").sum(axis=1), expected, atol=1e-5)
    np.testing.assert_allclose(compute_features(encoding, quantile="0500")[:, 0], expected * 12**0.5 / 8, atol=1e-5)


def test_periodic_features_of_an_hour_have_a_period_of_one_day(encoding):
    angles = 2 * np.pi * X[:, HOUR_COLUMN].numpy() / 24
    expected = np.column_stack([function(k * angles) for k in (1, 2) for function in (np.sin, np.cos)])
    np.testing.assert_allclose(compute_features(encoding, periodic="0020"), expected, atol=1e-5)


def test_target_statistic_is_proportional_to_the_shrunken_level_mean(encoding):
    one_hot, y = X[:, -LEVEL_COUNT:].numpy(), TASK.splits["train"].y
    expected = one_hot @ (one_hot.T @ y / (one_hot.sum(axis=0) + 10))
    np.testing.assert_allclose(compute_features(encoding, target="0001")[:, 0], expected / expected.std(), atol=1e-4)


def test_corrected_target_statistics_do_not_leak_a_random_target():
    rng = np.random.default_rng(0)
    one_hot, y = np.eye(500, dtype="f")[rng.integers(500, size=2000)], rng.normal(size=2000).astype("f")
    task = SupervisedTask({"train": Split(one_hot, y)}, 0, column_widths=(500,), categorical_columns=frozenset({0}))
    statistics, corrections = compute_level_statistics(task)[0]
    assert np.corrcoef(one_hot @ statistics, y)[0, 1] > 0.4
    assert abs(np.corrcoef(one_hot @ statistics + corrections, y)[0, 1]) < 0.07


@pytest.mark.parametrize("class_count", [0, 2])
def test_repeated_variation_gives_valid_genomes_with_exact_costs(class_count):
    encoding, rng = create_encoding(make_task(class_count=class_count)), np.random.default_rng(class_count)
    result = TrialResult(0, {SMOOTH_LOSS: 1, TRAINING_LOSS: 0.1}, column_importances="9037")
    parent, kinds = encoding.sample(rng), set()
    for iteration in range(120):
        original = copy.deepcopy(parent)
        mutate = encoding.mutate_teacher if iteration % 3 == 0 else encoding.mutate_with_feedback
        child = mutate(encoding.cross(parent, encoding.sample(rng), rng), result, rng)
        assert parent == original
        assert json.loads(json.dumps(child, allow_nan=False)) == child == encoding.repair_inputs(child)
        assert len(encoding.features(child)) == len(encoding.features(parent))
        if iteration % 4 == 0:
            module, cost = encoding.build_module(child).eval(), encoding.cost(child)
            encoding.inherit_weights(module, child, parent, encoding.build_module(parent).state_dict())
            with FlopCounterMode(display=False) as counter:
                assert module(X[:1]).isfinite().all()
            assert cost["params"] == sum(parameter.numel() for parameter in module.parameters())
            assert cost["flops"] == counter.get_total_flops()
            assert cost["inputs"] == len({key.column for key in module.inputs.keys})
        parent, kinds = child, kinds | child["inputs"].keys()
    assert kinds == set(encoding.config.input_kinds)


@pytest.mark.parametrize("class_count", [0, 2])
def test_pack_of_different_input_genes_has_the_gradients_of_autograd(class_count):
    """One step of plain gradient descent in the pack's coordinates must lower the loss as autograd predicts."""
    torch.manual_seed(0)
    encoding = create_encoding(make_task(class_count=class_count))
    genomes = [
        create_genome(encoding, {"raw": "1001", "periodic": "0020", "target": "0001"}, loss="huber"),
        create_genome(encoding, {"quantile": "4400", "embedding": "0002"}, (5, 4), target_transform="log"),
        create_genome(encoding, {"piecewise": "3030", "threshold": "2001", "raw": "0100"}, emphasis=0.5),
    ]
    modules = [encoding.build_module(genome) for genome in genomes]
    y = torch.rand(len(X), 2).softmax(1) if class_count else torch.tensor(TASK.splits["train"].y)

    def compute_losses():
        for module, genome in zip(modules, genomes, strict=True):
            outputs, delta = module.body(module.inputs(X)).double(), 0.5 if genome["loss"] == "huber" else 1e9
            if class_count:
                yield functional.cross_entropy(outputs, y.double())
            else:
                yield functional.huber_loss(outputs[:, 0], module.transform_targets(y).double(), delta=delta)

    rows = functional.pad(X, (0, 1))  # The out-of-fold correction is zero.
    pack = BatchedMlp(list(map(create_mlp_spec, modules, genomes)), len(X), 0, torch.float32, rows)
    losses = torch.stack(list(compute_losses()))
    expected_entry_gradient = torch.autograd.grad(losses[1], modules[1].inputs.entries)[0]
    pack.compute_gradients(rows, y)
    *layer_gradients, entry_gradients = pack.optimizer.gradients
    torch.testing.assert_close(entry_gradients.flatten()[LEVEL_COUNT:], expected_entry_gradient)
    masks = [rates > 0 for rates in pack.optimizer.learning_rates]
    expected_slopes = sum(
        (grad * mask).square().sum((1, 2)) for grad, mask in zip(layer_gradients, masks[:-1], strict=True)
    )
    for weights, gradient, mask in zip(pack.optimizer.weights[:-1], layer_gradients, masks[:-1], strict=True):
        weights.sub_(1e-3 * gradient * mask)
    pack.update_modules()
    slopes = (losses - torch.stack(list(compute_losses()))) / 1e-3
    torch.testing.assert_close(slopes.float(), expected_slopes, rtol=0.03, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_captured_steps_with_input_genes_match_eager_steps_and_do_not_synchronize(encoding, device):
    inputs = dict.fromkeys(encoding.config.input_kinds, "2222")
    genomes = [
        create_genome(encoding, inputs, loss="huber"),
        create_genome(encoding, {"raw": "1100"}, target_transform="log"),
    ]
    x, y = functional.pad(X, (0, 1)).to(device), torch.tensor(TASK.splits["train"].y).to(device)

    def train_pack(create_runner):
        torch.manual_seed(0)
        specs = [create_mlp_spec(encoding.build_module(genome).to(device), genome) for genome in genomes]
        return train_with_runner(BatchedMlp(specs, 32, 0, torch.float32, x), create_runner(), x, y, 20)

    create_runner = (lambda: GraphRunner(x.device, 0)) if device == "cuda" else TensorArgumentRunner
    torch.testing.assert_close(train_pack(create_runner), train_pack(EagerRunner), atol=1e-4, rtol=1e-3)
    if device == "cpu":
        runner = RecordingRunner()
        train_pack(lambda: runner)
        assert runner.synchronizations_by_name == {"compute_gradients": [], "_update_weights": []}


def test_edited_encoding_keeps_a_dense_first_layer_and_rejects_inapplicable_kinds(encoding):
    config = read_encoding_config("tabular") | {"profile": encoding.profile, "classes": 0}
    deep, rng = make_encoding(config | {"depth": {"min": 1, "max": 1}}, (9,), 1), np.random.default_rng(0)
    assert {deep.sample(rng)["layers"][0]["kind"] for _ in range(20)} == {"dense"}
    profile = encoding.profile.model_copy(update={"knots": [[]] * 4})
    with pytest.raises(InputError, match="apply to no column"):
        make_encoding(config | {"profile": profile, "input_kinds": ["piecewise"]}, (9,), 1)


def inherit_outputs(encoding, parent_genome, parent, child_genome):
    child = encoding.build_module(child_genome)
    encoding.inherit_weights(child, child_genome, parent_genome, parent.state_dict())
    return child(X).detach()


def test_added_features_units_and_finer_bins_preserve_the_function(encoding):
    torch.manual_seed(0)
    layers = [6, {"kind": "skip"}, 5]
    parent_genome = create_genome(encoding, {"raw": "1000", "piecewise": "0200", "embedding": "0001"}, layers)
    parent = encoding.build_module(parent_genome)
    torch.nn.init.normal_(parent.body[1].linear.weight)
    inputs = {"raw": "1010", "piecewise": "0500", "threshold": "3000", "embedding": "0002"}
    child_genome = create_genome(encoding, inputs, [9, {"kind": "skip"}, 7])
    torch.testing.assert_close(
        inherit_outputs(encoding, parent_genome, parent, child_genome), parent(X), atol=2e-3, rtol=0
    )


def test_narrowing_removes_the_units_without_influence(encoding):
    torch.manual_seed(0)
    parent_genome = create_genome(encoding, {"raw": "1100"}, [6], activation="tanh")
    parent = encoding.build_module(parent_genome)
    parent.body[1].linear.weight.data[:, [0, 2]] = 0
    child_genome = create_genome(encoding, {"raw": "1100"}, [4], activation="tanh")
    torch.testing.assert_close(inherit_outputs(encoding, parent_genome, parent, child_genome), parent(X))


def test_pruning_removes_the_least_important_column_first(encoding):
    levels = encoding.get_levels(create_genome(encoding, {"raw": "1110"}))
    pruned = encoding.input_space.prune_levels(levels, np.array([1, 0.01, 1, 1]), 0.1, np.random.default_rng(0))
    assert encoding.input_space.encode_levels(pruned) == {"raw": "1010"}


@pytest.mark.parametrize(("training_loss", "expected_sign"), [(0.1, 1), (1, -1)])
def test_feedback_aims_regularization(encoding, training_loss, expected_sign):
    parent = create_genome(encoding, {"raw": "1111"}, dropout=0.1, input_dropout=0.1)
    result, rng = TrialResult(0, {SMOOTH_LOSS: 1, TRAINING_LOSS: training_loss}), np.random.default_rng(0)
    children = [encoding.mutate_with_feedback(parent, result, rng) for _ in range(300)]
    assert expected_sign * sum(np.sign(child["dropout"] - 0.1) for child in children) > 10
