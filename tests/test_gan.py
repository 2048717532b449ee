"""Tests of E-GAN, the generator encoding, the sample metrics and `ne.gan`."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.linalg import sqrtm
from sklearn.neighbors import NearestNeighbors
from straightforward_egan import MUTATION_LOSSES, evolve_reference_generator
from support import get_reproducible_results, make_bar_images, make_orders_table
from test_contract import SimulatedKill, kill_after_events
from torch.utils.flop_counter import FlopCounterMode

import neuroevo as ne
from neuroevo.data.readers.mixtures import MIXTURES
from neuroevo.encodings import read_encoding_config
from neuroevo.generative.codec import TableCodec
from neuroevo.generative.config import GanConfig
from neuroevo.generative.egan import BETAS, EGan
from neuroevo.generative.encoding import GeneratorEncoding
from neuroevo.generative.metrics import compute_frechet_distance, compute_sample_metrics
from neuroevo.generative.modules import build_discriminator
from neuroevo.generative.problem import summarize_metrics

POINTS = MIXTURES["ring8"].sample_points(400)


def run_small_gan(data, **options):
    return ne.gan(data, **{"evaluations": 6, "effort": 3, "critic_width": 8, "quiet": True} | options)


def create_encoding(shape, **pinned_genes):
    return GeneratorEncoding(
        read_encoding_config(f"generator-{'cnn' if len(shape) == 3 else 'mlp'}"), shape, [], 500, pinned_genes
    )


def test_mutation_losses_match_known_values_and_decrease_with_logit():
    assert [loss(torch.zeros(())).item() for loss in MUTATION_LOSSES.values()] == pytest.approx(
        [-0.3466, 0.3466, 0.25], abs=1e-4
    )
    assert all((loss(torch.linspace(-4, 4, 9)).diff() < 0).all() for loss in MUTATION_LOSSES.values())


@pytest.mark.parametrize("name", MIXTURES)
def test_true_data_covers_every_mode(name):
    scores = MIXTURES[name].compute_coverage(MIXTURES[name].sample_points())
    assert scores == {"modes": len(MIXTURES[name].centers), "high_quality": pytest.approx(1 - np.exp(-4.5), abs=0.003)}


@pytest.mark.parametrize("shape", [(3,), (1, 9, 7)])
@pytest.mark.parametrize("mutations", [list(MUTATION_LOSSES), ["heuristic"]])
def test_shared_passes_select_the_same_child_as_reference_implementation(shape, mutations):
    def real(count):
        return torch.randn(count, *shape, dtype=torch.float64)

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        encoding, config = (
            create_encoding(shape, latent="mixture", layers=[8, 8]),
            GanConfig(mutations=mutations, select_every=1, gamma=1),
        )
        reference, discriminator = (
            encoding.build_module(encoding.get_initial_genomes()[0]),
            build_discriminator(shape, 8),
        )
        island = EGan(copy.deepcopy(reference), copy.deepcopy(discriminator), real, config, None)
        optimizer, initial_discriminator_weights = (
            torch.optim.Adam(reference.parameters(), 0.01, BETAS),
            island.discriminator.weights.clone(),
        )
        for step in range(6):
            torch.manual_seed(step)
            reference, optimizer, mutation = evolve_reference_generator(
                reference, optimizer, discriminator, real, config
            )
            torch.manual_seed(step)
            island.evolve_generators(0.01)
            assert island.best_mutation == mutation
            torch.testing.assert_close(
                island.parents[0, 0], torch.nn.utils.parameters_to_vector(reference.parameters())
            )
        assert island.discriminator.weights.equal(initial_discriminator_weights)
    finally:
        torch.set_default_dtype(torch.float32)


@given(st.sampled_from([(1,), (5,), (1, 5, 9), (3, 33, 20)]), st.integers(0, 1000))
def test_cost_matches_parameters_and_flops_of_built_module(shape, seed):
    encoding, rng = create_encoding(shape), np.random.default_rng(seed)
    genome, other = encoding.get_initial_genomes()[seed % 2], encoding.get_initial_genomes()[-1]
    for _ in range(4):
        genome = encoding.cross(encoding.mutate_layers(encoding.mutate(genome, rng), rng), other, rng)
    module = encoding.build_module(genome)
    assert module(2).shape == (2, *shape)
    with FlopCounterMode(display=False) as counter:
        module.body(torch.zeros(1, genome["noise"]))
    assert encoding.cost(genome) == {
        "params": sum(p.numel() for p in module.parameters()),
        "flops": counter.get_total_flops(),
    }


def test_metrics_match_scipy_and_scikit_learn():
    rng = np.random.default_rng(0)
    real, fakes = rng.normal(size=(200, 3)), rng.normal(0.5, 1.5, size=(200, 3))
    real_covariance, fake_covariance = np.cov(real.T), np.cov(fakes.T)
    expected = np.sum((real.mean(0) - fakes.mean(0)) ** 2) + np.trace(
        real_covariance + fake_covariance - 2 * sqrtm(real_covariance @ fake_covariance).real
    )
    assert compute_frechet_distance(torch.tensor(real), torch.tensor(fakes)).item() == pytest.approx(expected)
    neighbors = NearestNeighbors(n_neighbors=5).fit(np.vstack([real, fakes])).kneighbors()[1]
    same_set_fraction = np.mean((neighbors < 200) == (np.arange(400) < 200)[:, None])
    assert compute_sample_metrics(*map(torch.tensor, (fakes, real, real + 9)))["error"] == pytest.approx(
        2 * same_set_fraction - 1
    )


def test_summary_reports_mode_collapse_and_copying():
    training, real, new_rows = torch.tensor(MIXTURES["ring8"].sample_points(1500)).split(500)
    assert not {"collapsed", "copying:"} & set(
        summarize_metrics(compute_sample_metrics(new_rows, real, training), None).split()
    )
    assert "copying" in summarize_metrics(compute_sample_metrics(training, real, training), None)
    assert "collapsed" in summarize_metrics(
        compute_sample_metrics(new_rows[0] + 0.01 * torch.randn(500, 2), real, training), None
    )


def test_table_round_trips_through_codec():
    table = make_orders_table().assign(day=lambda rows: pd.to_datetime(rows["day"]))
    codec = TableCodec.fit(table, table, [], None)
    decoded = codec.decode(codec.encode(table))
    pd.testing.assert_frame_equal(decoded, table.drop(columns="order_id"), check_dtype=False)


def test_samples_match_mode_weights_despite_unequal_column_scales():
    rng, centers, mode_weights = np.random.default_rng(0), np.array([[0, 0], [900, 1], [2000, 0]]), [0.8, 0.15, 0.05]
    samples = (
        run_small_gan(rng.normal(rng.choice(centers, 2000, p=mode_weights), [20, 0.01])).pick().sample(4000, seed=0)
    )
    is_near = np.linalg.norm((samples[:, None] - centers) / [20, 0.01], axis=2) < 3
    assert is_near.mean(axis=0) == pytest.approx(mode_weights, abs=0.03)


@pytest.mark.slow
def test_adversarial_training_alone_learns_a_line():
    x = np.random.default_rng(0).uniform(-1, 1, 1000)
    options = {"genes": {"latent": "normal", "layers": [16], "rate": 4e-3}, "islands": 1, "critic_width": 32}
    samples = run_small_gan(np.column_stack([x, 5 - 2 * x]), evaluations=2, effort=400, **options).pick().sample(500)
    assert np.corrcoef(samples.T)[0, 1] < -0.95
    assert samples[:, 0].std() == pytest.approx(x.std(), rel=0.3)


def test_seeded_run_is_identical_after_crashes_and_on_workers(tmp_path, monkeypatch, client):
    options = {"evaluations": 8, "parallel": 4, "parents": 2, "selection": "pareto", "select_every": 1}
    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
            kill_after_events(patch, 7)
            run_small_gan(POINTS, out=tmp_path, **options)
    assert get_reproducible_results(
        run_small_gan(POINTS, out=tmp_path, client=client, **options)
    ) == get_reproducible_results(run_small_gan(POINTS, **options))


def test_cli_samples_keep_column_names_categories_and_units(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = make_orders_table().rename(columns={"colour": "=1+1"})
    table.to_csv(tmp_path / "shop.csv", index=False)
    result = command("gan", "shop.csv", "--evaluations=4", "--workers=0", "--set=effort=3", "--out=run")
    assert "look real" in result.err
    command("sample", "run", "--count=500", "--out=rows.csv")
    rows = pd.read_csv(tmp_path / "rows.csv")
    assert list(rows) == ["size", "weight", "'=1+1", "day", "shop", "grade"]
    assert set(rows["grade"]) == {3, 7, 20}
    assert rows["weight"].mean() == pytest.approx(50, abs=2)
    assert ((rows["'=1+1"] == "red") == (rows["grade"] == 20)).mean() > 0.9


def test_unlabeled_image_directory_gives_image_samples_and_grid(tmp_path):
    for index, image in enumerate(make_bar_images(60)[0]):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    generator = run_small_gan(tmp_path, evaluations=2).pick()
    samples = generator.sample(5, seed=1)
    assert (samples.shape, samples.dtype) == ((5, 10, 10), np.uint8)
    assert np.array_equal(samples, generator.sample(5, seed=1))
    assert generator.render_samples(samples).width > generator.render_samples(samples).height


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (POINTS[:20], {}, "at least 40"),
        (np.ones((50, 2)), {}, "no column that varies"),
        (POINTS, {"encoding": "mlp"}, "encoding of generators"),
        (POINTS, {"genes": {"latent": "normel"}}, "Did you mean 'normal'"),
        (POINTS, {"genes": {"rates": 1}}, "Did you mean 'rate'"),
        (POINTS, {"target": 0}, "no --target"),
    ],
)
def test_invalid_input_raises_error_with_cause(data, options, message):
    with pytest.raises(ne.InputError, match=message):
        run_small_gan(data, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("data", [POINTS, make_bar_images()[0]], ids=["points", "images"])
def test_training_succeeds_on_cuda(data):
    trials = run_small_gan(data, device="cuda").trials()
    assert set(trials["device"]) == {"cuda"}
    assert trials["failure"].isna().all()
