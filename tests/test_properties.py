"""Property tests of variation in every encoding, of journal truncation, and of the parsers."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import get_reproducible_results

import neuroevo as ne
from neuroevo.core.constraints import parse_constraints
from neuroevo.core.records import get_genome_key
from neuroevo.core.registry import find_bundled_files
from neuroevo.encodings import adapt_encoding_config, make_encoding, read_encoding_config
from neuroevo.generative.encoding import GeneratorEncoding
from neuroevo.pipeline.config import LaunchConfig, SearchConfig, build_configs, parse_assignment

CONSTRAINT_TOKENS = st.sampled_from(
    ["params", "error", "<=", "<", "=", " and ", ",", "5", "k", "1e", "-", ".", "_", "inf", "٣", " "]
)
SETTING_NAMES = sorted(
    {*SearchConfig.model_fields, *LaunchConfig.model_fields, "seed", "target", "ignore", "stage.0.kind", "data"}
)
SETTING_VALUES = st.sampled_from(
    ["", "0", "-1", "1e999", "nan", "true", "[]", "[[1]]", "{}", "{a=1}", "'x'", "1979-05-27"]
)


# The tabular encoding needs a table; test_tabular_encoding.py checks the same properties.
@pytest.mark.parametrize("name", [name for name in find_bundled_files("encoding") if name != "tabular"])
@settings(max_examples=2)
@given(st.integers(0, 999))
def test_repeated_variation_preserves_parents_and_parameter_count(name, seed):
    rng, shape = np.random.default_rng(seed), (2, 9, 7)
    encoding_config = adapt_encoding_config(read_encoding_config(name), {}, 50, 3)
    is_generator = encoding_config["family"] == "generator"
    space = (
        GeneratorEncoding(encoding_config, shape if "cnn" in name else (5,), [], 500, {})
        if is_generator
        else make_encoding(encoding_config, shape, 3)
    )
    parents = space.get_initial_genomes()[:2] if is_generator else [space.sample(rng), space.sample(rng)]
    for _ in range(150):
        parents_key = get_genome_key(parents)
        child = space.mutate(space.cross(*parents, rng), rng)
        assert get_genome_key(parents) == parents_key
        assert json.loads(json.dumps(child, allow_nan=False)) == child
        parents = [child, parents[0]]
    child = min(parents, key=lambda genome: space.cost(genome)["params"])
    module = space.build_module(child).eval()
    assert sum(weights.numel() for weights in module.parameters()) == space.cost(child)["params"]
    assert len(module(2 if is_generator else torch.zeros(2, *shape))) == 2


def minimize_with_ties(output_directory, **options):
    """Every candidate has the same constraint violation, so only seeded tie-breaking orders them."""
    space = {"x": ne.Float(0, 1), "y": ne.Float(0, 1)}
    options |= {"strategy": "nsga3", "objectives": "error,y", "limit": "load<1", "population": 3, "parallel": 2}
    return ne.minimize(
        lambda genes: {"error": genes["x"], "y": genes["y"], "load": 2},
        space,
        evaluations=9,
        out=output_directory,
        quiet=True,
        **options,
    )


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return minimize_with_ties(tmp_path_factory.mktemp("uninterrupted") / "run")


@pytest.mark.filterwarnings("ignore:No model meets")
@settings(max_examples=40)
@given(st.data())
def test_journal_truncated_at_any_byte_resumes_to_same_result(uninterrupted_run, tmp_path_factory, data):
    run_directory = shutil.copytree(uninterrupted_run.path, tmp_path_factory.mktemp("truncated") / "run")
    journal = (run_directory / "journal.jsonl").read_bytes()
    (run_directory / "journal.jsonl").write_bytes(journal[: data.draw(st.integers(0, len(journal) - 1))])
    (run_directory / "journal.backup").unlink()  # With a longer backup, the resume is refused.
    assert ne.load(run_directory).status()["state"] == "interrupted"
    assert get_reproducible_results(minimize_with_ties(run_directory)) == get_reproducible_results(uninterrupted_run)


@pytest.mark.filterwarnings("ignore:No model meets")
def test_infeasible_ties_are_broken_identically_on_workers(uninterrupted_run, client, tmp_path):
    assert get_reproducible_results(minimize_with_ties(tmp_path, client=client)) == get_reproducible_results(
        uninterrupted_run
    )


@settings(max_examples=300)
@given(st.lists(CONSTRAINT_TOKENS, max_size=7).map("".join) | st.text(max_size=12))
def test_constraint_text_is_rejected_or_round_trips(text):
    with contextlib.suppress(ne.InputError):
        parsed = parse_constraints(text, ["params", "error"])
        assert parse_constraints(list(map(str, parsed)), ["params", "error"]) == parsed


@given(st.sampled_from(["<=", "<", ">=", ">", "=="]), st.floats(allow_nan=False, allow_infinity=False), st.floats())
def test_constraint_matches_python_comparison(comparison, bound, value):
    [constraint] = parse_constraints(f"Params {comparison} {bound!r}", ["params"])
    assert constraint.is_satisfied({"params": value}) == eval(f"value {comparison} bound")


@settings(max_examples=400)
@given(st.sampled_from(SETTING_NAMES) | st.text(max_size=6), SETTING_VALUES | st.text(max_size=6))
def test_assignment_is_rejected_or_gives_serializable_config(name, value):
    with contextlib.suppress(ne.InputError):
        config, _ = build_configs("search", dict([parse_assignment(f"{name}={value}")]))
        assert json.loads(json.dumps(config.model_dump(), allow_nan=False))["stage"][0]["kind"] == "search"


@pytest.mark.slow
def test_function_can_start_data_loader_processes_on_local_workers():
    def sum_loader_batches(genes):
        from torch.utils.data import DataLoader

        return float(sum(DataLoader(range(genes["n"]), num_workers=2)))

    assert ne.minimize(sum_loader_batches, {"n": [5]}, evaluations=1, workers=1, quiet=True).pick().score == 10
