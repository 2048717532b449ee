"""Tests of the chain encoding and its layers: exact costs, variation, weight inheritance and validation."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from neuroevo import InputError
from neuroevo.core.builtins import REGISTRY, RegistryEntry
from neuroevo.core.registry import find_bundled_files, read_toml
from neuroevo.encodings import make_encoding
from neuroevo.encodings.genes import CategoricalGene, GeneSet, define_default_choice
from neuroevo.encodings.layers.base import Layer, LayerSpec, get_layer

# The excluded encodings have no gradients, or use operations that torch's FLOP counter omits.
# test_properties.py covers them. The tabular encoding needs a table, so test_tabular_encoding.py covers it.
EXCLUDED_PREFIXES = ("tabular", "generator", "lsm", "snn", "neat", "pnn")
ENCODING_NAMES = [name for name in find_bundled_files("encoding") if not name.startswith(EXCLUDED_PREFIXES)]
SHAPES = st.one_of(st.tuples(st.integers(1, 20)), st.tuples(st.integers(1, 4), st.integers(1, 13), st.integers(1, 13)))


def load_encoding(name, shape, output_count=3):
    overrides = {"units": {"min": 4, "max": 9}} if name == "evocnn" else {}
    return make_encoding(read_toml("encoding", name) | overrides, shape, output_count)


def assert_child_trains_and_has_exact_costs(encoding, rng):
    """Check one random child against torch's parameter and FLOP counts, and return its genome."""
    parent = encoding.sample(rng)
    genome = encoding.mutate(encoding.cross(parent, encoding.sample(rng), rng), rng)
    module = encoding.build_module(genome)
    encoding.inherit_weights(module, genome, parent, encoding.build_module(parent).state_dict())
    with FlopCounterMode(display=False) as counter:
        outputs = module(torch.randn(2, *encoding.shape))
    outputs.sum().backward()
    assert outputs.shape == (2, encoding.outputs)
    cost = encoding.cost(genome)
    assert cost["params"] == sum(parameter.numel() for parameter in module.parameters())
    assert cost["flops"] == counter.get_total_flops() // 2
    assert len(encoding.features(genome)) == len(encoding.features(parent))
    return genome


@pytest.mark.parametrize("name", ENCODING_NAMES)
@settings(max_examples=30)
@given(shape=SHAPES, output_count=st.integers(1, 5), seed=st.integers(0, 10**6))
def test_genomes_train_on_any_shape_and_costs_match_torch(name, shape, output_count, seed):
    encoding = load_encoding(name, shape, output_count)
    assert (encoding.shape, encoding.outputs) == (shape, output_count)
    assert_child_trains_and_has_exact_costs(encoding, np.random.default_rng(seed))


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_repeated_variation_stays_in_the_search_space_and_does_not_modify_parents(name):
    config, encoding, rng = read_toml("encoding", name), load_encoding(name, (3, 16, 16)), np.random.default_rng(0)
    genome, depth_change_signs, kinds = encoding.sample(rng), set(), set()
    for _ in range(1500):
        original = copy.deepcopy(genome)
        use_mutation = rng.random() < 0.9
        child = encoding.mutate(genome, rng) if use_mutation else encoding.cross(genome, encoding.sample(rng), rng)
        assert genome == original
        assert config["depth"]["min"] <= len(child["layers"]) <= config["depth"]["max"]
        assert all(child[gene] in choices for gene, choices in config["genes"].items())
        for layer in child["layers"]:
            kinds.add(layer["kind"])
            for gene, domain in config["layers"][layer["kind"]].items():
                assert layer[gene] in (range(domain["min"], domain["max"] + 1) if gene == "width" else domain)
        depth_change_signs.add(np.sign(len(child["layers"]) - len(genome["layers"])))
        genome = child
    assert depth_change_signs == {-1, 0, 1}
    assert kinds == set(config["layers"])


def make_dense(width):
    return {"kind": "dense", "width": width}


def make_conv(width, kernel=3, kind="conv"):
    return {"kind": kind, "width": width, "kernel": kernel, "stride": 1}


def test_crossover_joins_a_prefix_of_one_parent_to_a_suffix_of_the_other():
    encoding, rng = load_encoding("mlp", (4,)), np.random.default_rng(0)
    first = {**encoding.sample(rng), "layers": [make_dense(width) for width in (1, 2)]}
    second = {**encoding.sample(rng), "layers": [make_dense(width) for width in (5, 6, 7, 8)]}
    children = {tuple(layer["width"] for layer in encoding.cross(first, second, rng)["layers"]) for _ in range(400)}
    assert children == {(1, 2)[:stop] + (5, 6, 7, 8)[start:] for stop in range(3) for start in range(5)}


SKIP, POOL, RESIDUAL = {"kind": "skip"}, {"kind": "pool", "mode": "max"}, {"kind": "residual", "kernel": 3}
#: The encoding, the parent's layers and the child's layers, for each function-preserving mutation.
MORPHISMS = {
    "widen one layer": ("mlp", [make_dense(4), make_dense(5)], [make_dense(9), make_dense(5)]),
    "widen all layers": ("mlp", [make_dense(4), SKIP, make_dense(5)], [make_dense(6), SKIP, make_dense(8)]),
    "insert skip": ("mlp", [make_dense(4), make_dense(5)], [make_dense(4), SKIP, make_dense(5)]),
    "insert second skip": ("mlp", [make_dense(4), SKIP], [make_dense(4), SKIP, SKIP]),
    "add channels": ("cnn", [make_conv(4), POOL, RESIDUAL, make_conv(5)], [make_conv(7), POOL, RESIDUAL, make_conv(6)]),
    "widen before separable": (
        "cnn",
        [make_conv(4), make_conv(5, kind="separable")],
        [make_conv(6), make_conv(5, 5, "separable")],
    ),
    "widen before dense": ("cnn", [make_conv(4), make_dense(8)], [make_conv(6), make_dense(12)]),
    "enlarge kernels": ("cnn", [make_conv(4), make_conv(5, 1)], [make_conv(4, 5), make_conv(5, 3)]),
    "insert residual": ("cnn", [make_conv(4), POOL, make_conv(5)], [make_conv(4), POOL, RESIDUAL, make_conv(5)]),
}


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("morphism", MORPHISMS)
def test_widening_and_deepening_preserve_the_function(morphism, activation):
    name, parent_layers, child_layers = MORPHISMS[morphism]
    encoding = load_encoding(name, (2, 9, 9))
    genes = {**encoding.get_initial_genomes()[0], "activation": activation, "grid": 2, "norm": "batch"}
    parent, child = {**genes, "layers": parent_layers}, {**genes, "layers": child_layers}
    parent_module, child_module, inputs = (
        encoding.build_module(parent),
        encoding.build_module(child),
        torch.randn(16, 2, 9, 9),
    )
    for parameter in parent_module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    parent_module(inputs)  # Updates the running statistics of batch normalization.
    encoding.inherit_weights(child_module, child, parent, parent_module.state_dict())
    torch.testing.assert_close(child_module.eval()(inputs), parent_module.eval()(inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"dept": 3}, "Did you mean 'depth'"),
        ({"layers": {"dnse": {}}}, "layers: .*Did you mean 'dense'"),
        ({"layers": {"dense": {"widht": 3}}}, "layers.dense: .*Did you mean 'width'"),
        ({"layers": {}}, "no kind of layer"),
        ({"depth": {"min": 4, "max": 2}}, "above max"),
        ({"depth": {"min": 1, "max": 999}}, "limit is 64"),
        ({"genes": {"activation": ["rleu"]}}, "genes.activation"),
        ({"genes": {"rate": []}}, "genes.rate"),
        ({"starters": [{"layers": [{"kind": "lstm"}]}]}, "starters.0.layers.0.kind"),
        ({"starters": [{"layers": [{"kind": "pool", "mode": 3}]}]}, "starters.0.layers.0.mode"),
    ],
)
def test_invalid_config_error_names_the_setting(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        make_encoding(read_toml("encoding", "mlp") | overrides, (4,), 2)


@pytest.mark.parametrize(
    ("layers", "expected_message"),
    [([4, make_conv(2)], "'dense', 'skip' must come last"), ([4] * 65, "64 layers at most")],
)
def test_invalid_explicit_layer_sequence_is_rejected(layers, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_encoding("cnn", (1, 8, 8)).create_genome(layers, {})


def test_planning_does_not_import_torch():
    script = """
import sys
from neuroevo.encodings import make_encoding, read_encoding_config

encoding = make_encoding(read_encoding_config("cnn"), (3, 16, 16), 2)
for genome in encoding.get_initial_genomes():
    encoding.cost(genome), encoding.features(genome), encoding.describe(genome)
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).strip() == "False"


class GroupedConvGenes(GeneSet):
    multiplier: CategoricalGene[int] = define_default_choice(1)


class GroupedConvLayer(Layer):
    """A 1x1 depthwise convolution with a channel multiplier, which is a gene that no built-in layer has."""

    genes_type = GroupedConvGenes

    def infer_spec(self, genes, input_shape, context):
        channel_count = input_shape[0] * genes["multiplier"]
        return LayerSpec(self.kind, input_shape, (channel_count, *input_shape[1:]), channel_count, context)

    def format_labels(self, spec):
        return [f"grouped {spec.output_shape[0]}"]

    def build_modules(self, spec):
        in_channels = spec.input_shape[0]
        return {"conv": torch.nn.Conv2d(in_channels, spec.output_shape[0], 1, groups=in_channels, bias=False)}


def test_new_layer_kind_needs_only_a_registry_entry(monkeypatch, request):
    monkeypatch.setitem(REGISTRY["layer"], "grouped", RegistryEntry(GroupedConvLayer, ""))
    request.addfinalizer(get_layer.cache_clear)
    config = {
        "depth": {"min": 1, "max": 3},
        "layers": {"grouped": {"multiplier": [1, 2]}, "pool": {}},
        "starters": [{"layers": [{"kind": "grouped", "multiplier": 2}]}],
    }
    encoding, rng = make_encoding(config, (3, 8, 8), 2), np.random.default_rng(0)
    assert [encoding.describe(genome) for genome in encoding.get_initial_genomes()] == ["3x8x8 > grouped 6 > 2 (relu)"]
    genomes = [assert_child_trains_and_has_exact_costs(encoding, rng) for _ in range(20)]
    assert {layer.get("multiplier") for genome in genomes for layer in genome["layers"]} == {None, 1, 2}
