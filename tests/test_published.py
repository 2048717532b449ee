"""The encodings and strategies of published architecture searches, against the properties that their papers state."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_bar_images, make_orders_table, run_small_search

import neuroevo as ne
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Trial, TrialResult
from neuroevo.encodings import make_encoding, read_encoding_config
from neuroevo.methods.evocnn.strategy import EvoCnnGa
from neuroevo.methods.genetic_cnn import remove_unused_nodes
from neuroevo.methods.ippso import SUBNETS, decode_address, encode_address
from neuroevo.methods.nsga_net.strategy import sample_block_sequences
from neuroevo.strategies.map_elites import MapElites

RANDOM_GENERATORS = st.integers(0, 10_000).map(np.random.default_rng)
PIPELINES = ["evocnn", "ippso", "nsga-net", "graph-cnn", "surrogate-gbdt", "pso-pso", "map-elites"]
PIPELINES += ["hpo-ga", "hpo-pso", "hpo-de", "hpo-es"]


def create_encoding(name, shape=(1, 12, 12), **overrides):
    return make_encoding(read_encoding_config(name) | overrides, shape, 3)


def test_ippso_address_round_trips():
    assert divmod(encode_address("conv", kernel=2, width=32, stride=2), 256) == (2, 125)
    for kind, (_, widths) in SUBNETS.items():
        names = [name for name in widths if name != "unused"]
        for values in itertools.product(*(range(1, 2 ** widths[name] + 1) for name in names)):
            fields = dict(zip(names, values, strict=True))
            assert decode_address(encode_address(kind, **fields)) == (kind, fields)


def test_ippso_disabled_slots_add_no_layer():
    space = create_encoding("ippso")
    assert space.decode([0.1, 0.5] + [1.0, 0.3] * 6) == space.decode([0.1, 0.5] + [1.0, 0.9] * 6)
    assert len(space.decode_nodes(space.decode([0.1, 0.5] + [1.0, 0.3] * 6))) == 1


@given(RANDOM_GENERATORS)
def test_evocnn_crossover_keeps_unit_kinds_and_order(rng):
    space = create_encoding("evocnn")
    first, second = space.sample(rng), space.sample(rng)
    assert [u["kind"] for u in space.cross(first, second, rng)["units"]] == [u["kind"] for u in first["units"]]


def create_completed_trial(trial_id, error, params, genome=None):
    cost = {"params": params, "flops": 2 * params}
    return CompletedTrial(Trial(trial_id, trial_id, genome or {}, "", cost), TrialResult(trial_id, {"error": error}))


def test_slack_tournament_prefers_the_smaller_network_within_alpha():
    select_winner, large = (
        EvoCnnGa(None, ObjectiveSet(("error",)), 4, 0).select_winner,
        create_completed_trial(0, 0.10, 1e6),
    )
    assert select_winner(large, create_completed_trial(1, 0.12, 1e3)).id == 1
    assert select_winner(create_completed_trial(1, 0.20, 1e3), large).id == 0


@given(RANDOM_GENERATORS)
def test_nsga_net_bit_count_and_crossover_match_the_paper(rng):
    space = create_encoding("nsga-net")
    assert (create_encoding("nsga-net", nodes=4).dimensions, space.dimensions) == (21, 48)
    parents = space.sample(rng), space.sample(rng)
    first, second, child = ("".join(genome["phases"]) for genome in (*parents, space.cross(*parents, rng)))
    assert all(c == a for a, b, c in zip(first, second, child, strict=True) if a == b)
    assert sorted(bits.count("1") for bits in (first, second, child))[1] == child.count("1")


def test_bayesian_network_samples_only_observed_transitions():
    sequences = {"".join(blocks) for blocks in sample_block_sequences(["axp", "bxq", "cyr"], np.random.default_rng(0))}
    assert sequences == {"axp", "axq", "bxp", "bxq", "cyr"}


def test_removing_unused_nodes_is_canonical_and_preserves_outputs():
    stage = [["maxpool3", [0]], ["conv3", [1]], ["identity", [1, 0]]]
    assert remove_unused_nodes(stage) == remove_unused_nodes([["sep3", [0]], ["maxpool3", [0]], ["identity", [0, 2]]])
    space = create_encoding("graph", widths=[4])
    full_module, pruned_module = (
        space.build_module({"stages": [graph]}).eval() for graph in (stage, remove_unused_nodes(stage))
    )
    assert not pruned_module.load_state_dict(full_module.state_dict(), strict=False).missing_keys
    assert torch.equal(full_module(x := torch.randn(2, 1, 12, 12)), pruned_module(x))


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(1, 300)), min_size=1, max_size=30))
def test_map_elites_keeps_the_lowest_loss_per_cell(results):
    strategy = MapElites(create_encoding("mlp"), ObjectiveSet(("error",)), 4, 0, descriptors={"params": 1})
    for trial_id, result in enumerate(results):
        strategy.tell(create_completed_trial(trial_id, *result))
    best_loss_by_cell = {params.bit_length() - 1: error for error, params in sorted(results, reverse=True)}
    assert {cell: elite.loss for (cell,), elite in strategy.elites.items()} == best_loss_by_cell


@pytest.mark.parametrize("name", PIPELINES)
def test_published_pipeline_completes_without_failures(name):
    small_settings = {"population": 4, "effort": 3, "limit": "flops<=3m"}
    run = ne.run(name, make_bar_images(side=8), evaluations=9, quiet=True, **small_settings)
    assert (run.status()["completed"], run.status()["failed"]) == (9, 0)
    assert run.pick().test_error is not None
    assert set(run.front()["id"]) <= set(run.population()["id"])


def test_epochs_set_the_step_count_unless_the_time_budget_truncates_it():
    images = make_bar_images(count=400, side=8)
    trials = ne.run("hpo-de", images, evaluations=1, epochs=16, finish=0, quiet=True).trials()
    assert trials["steps"].tolist() == [16 * 280 / 128]
    time_limited_run = ne.run("hpo-de", images, time=4, epochs=10_000, population=4, quiet=True)
    assert time_limited_run.evaluations >= 4


def test_inner_pso_penalty_reduces_the_weight_norm():
    def compute_weight_norms(decay):
        trainer = [{"method": "pso", "l2_penalty": decay}]
        run = ne.run(
            "pso-pso", make_orders_table(), evaluations=2, finish=0, trainer=trainer, limit="weight_norm<1m", quiet=True
        )
        return run.trials()["weight_norm"]

    assert (compute_weight_norms(1.0) < compute_weight_norms(0.0)).all()


def test_feature_map_narrower_than_the_stride_trains_in_float32(tmp_path):
    """oneDNN computes a wrong bfloat16 gradient for such a convolution."""
    (tmp_path / "narrow.toml").write_text(
        "depth = { min = 3, max = 3 }\nlayers.conv = { width = { min = 16, max = 17 }, kernel = [3], stride = [4] }"
    )
    run = run_small_search(make_bar_images(), encoding=tmp_path / "narrow.toml", evaluations=2, precision="bfloat16")
    assert set(run.trials()["precision"]) == {"float32"}
