"""Time-to-first-spike networks and liquid state machines, against direct simulations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_orders_table

import neuroevo as ne
from neuroevo.encodings import adapt_encoding_config, make_encoding, read_encoding_config
from neuroevo.methods.lsm.kernels import POTENTIAL_DECAY
from neuroevo.methods.snn.kernels import TAU, simulate_layer

RNG = np.random.default_rng(0)
TIMES, WEIGHTS, DELAYS = (
    RNG.uniform(0, high, shape).astype("f4") for high, shape in ((4, (9, 5)), (0.7, (3, 5)), (3, (3, 5)))
)
LSM_ENCODING = make_encoding(adapt_encoding_config(read_encoding_config("lsm"), {"neurons": [40]}, 0, 0), (6,), 2)


def test_spike_times_match_the_spike_response_formula():
    time_grid = np.linspace(0, 20, 20_001)
    ages = (time_grid[:, None, None, None] - TIMES[:, None] - DELAYS).clip(0) / TAU
    is_above_threshold = (WEIGHTS * ages * np.exp(1 - ages)).sum(-1) >= 1
    assert is_above_threshold.any()
    np.testing.assert_allclose(
        simulate_layer(TIMES, WEIGHTS, DELAYS)[0],
        np.where(is_above_threshold.any(0), time_grid[is_above_threshold.argmax(0)], np.inf),
        atol=0.1,
    )


def test_spikes_shift_with_inputs_and_ignore_zero_weights():
    np.testing.assert_allclose(
        simulate_layer(TIMES + 1.37, WEIGHTS, DELAYS)[0], simulate_layer(TIMES, WEIGHTS, DELAYS)[0] + 1.37, atol=1e-4
    )
    without_first_input = (np.ascontiguousarray(array[:, 1:]) for array in (TIMES, WEIGHTS, DELAYS))
    assert np.array_equal(
        simulate_layer(TIMES, WEIGHTS * (np.arange(5) > 0), DELAYS), simulate_layer(*without_first_input)
    )


def test_lsm_matches_a_dense_simulation():
    torch.manual_seed(0)
    module, x = LSM_ENCODING.build_module(LSM_ENCODING.fill_defaults({"layers": 2})), 2 * torch.randn(7, 6)
    matrix = torch.zeros(52, 52)
    matrix[torch.arange(52).repeat_interleave(module.starts.diff()), module.targets.long()] = module.weights[:, 0]
    rates = torch.cat([x, -x], 1).div(3).clamp(0, 1)
    inputs, potentials, spikes, counts = torch.full((7, 12), 0.5), torch.zeros(7, 40), torch.zeros(7, 52), 0
    for _ in range(module.steps):
        inputs, potentials = (
            inputs + rates,
            (float(POTENTIAL_DECAY) * potentials + (spikes @ matrix)[:, 12:]).clamp(-1, 2),
        )
        spikes = (torch.cat([inputs, potentials], 1) >= 1).float()
        inputs, potentials, counts = inputs - spikes[:, :12], potentials - spikes[:, 12:], counts + spikes[:, 12:]
    assert counts.sum() > 100
    torch.testing.assert_close(module.compute_features(x)[:, :-1] * module.steps, counts)


@given(st.integers(0, 999), st.integers(0, 2))
def test_neighborhood_changes_only_its_genes_and_keeps_the_neuron_count(seed, neighborhood_index):
    rng = np.random.default_rng(seed)
    neighborhood = LSM_ENCODING.neighborhoods[neighborhood_index]
    child = neighborhood.sample_neighbor(parent := LSM_ENCODING.sample(rng), rng)
    changed = {name.split()[0] for name in parent.keys() & child if parent[name] != child[name]}
    assert changed <= {*neighborhood.gene_names}
    assert sum(len(projection.targets) for projection in LSM_ENCODING.compute_projections(child)[::2]) == 40
    assert LSM_ENCODING.cost(child)["params"] == sum(
        weights.numel() for weights in LSM_ENCODING.build_module(child).parameters()
    )


def test_lsm_training_changes_only_the_readout():
    stages = [{"kind": "network", "encoding": "lsm", "neurons": 50}, {"kind": "train"}]
    run = ne.run({"stage": stages}, make_orders_table(), evaluations=1, quiet=True)
    untrained, trained = (run.pick(trial) for trial in (0, 1))
    assert trained.val_error < min(untrained.val_error, 0.3)
    assert untrained.module.weights.equal(trained.module.weights)
    with pytest.raises(ne.InputError, match="cannot be exported"):
        trained.export("never.onnx")
