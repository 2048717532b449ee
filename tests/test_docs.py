"""The documentation: its examples run, its links resolve, and the public API has complete docstrings."""

import inspect
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from support import make_orders_table, run_cli, run_small_search
from typer.main import get_command

import neuroevo as ne
from neuroevo.cli.main import app
from neuroevo.core.builtins import REGISTRY
from neuroevo.core.registry import list_entries

DOCS = Path(__file__).parent.parent / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
PUBLIC_FUNCTION_NAMES = [name for name in ne.__all__ if inspect.isfunction(getattr(ne, name))]


def read_example(page, language):
    """Return the first code block in `language` on a page of docs/."""
    return re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_runs_page_example_finds_an_accurate_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(read_example("runs.md", "python").replace("evaluations=8", "evaluations=8, effort=30"), namespace)
    assert namespace["model"].test_error < 0.2


def test_encodings_page_example_defines_the_search_space(tmp_path):
    (tmp_path / "custom.toml").write_text(read_example("encodings.md", "toml"))
    genomes = run_small_search(make_orders_table(), encoding=tmp_path / "custom.toml").trials()["genome"]
    assert {genome["activation"] for genome in genomes} == {"relu", "tanh"}


def test_evolve_page_example_converges():
    namespace = {}
    exec(read_example("evolve.md", "python"), namespace)
    assert namespace["best"].score < 0.01
    assert namespace["run"].evaluations == 2000


def test_gan_page_example_samples_realistic_rows():
    namespace = {}
    exec(read_example("gan.md", "python"), namespace)
    assert namespace["rows"]["petal length (cm)"].mean() == pytest.approx(3.76, abs=0.4)


def test_pipelines_page_example_reduces_the_error(tmp_path):
    make_orders_table().eval("y = size ** 2").to_csv(tmp_path / "plant.csv", index=False)
    (tmp_path / "custom.toml").write_text(read_example("pipelines.md", "toml"))
    errors = ne.run(tmp_path / "custom.toml", quiet=True).stages()["error_after"]
    assert errors.iloc[-1] < errors.iloc[0] / 2


def test_minimize_page_examples_converge_in_python_and_cli(tmp_path):
    (tmp_path / "experiment.py").write_text(read_example("minimize.md", "python").partition("run = ")[0])
    (tmp_path / "tune.toml").write_text(read_example("minimize.md", "toml"))
    namespace = {}
    exec(read_example("minimize.md", "python"), namespace)
    assert namespace["run"].pick().score < 0.02
    run_cli("run", tmp_path / "tune.toml", "--evaluations", 30, "--workers", 1, "--out", tmp_path / "run")
    assert json.loads(run_cli("front", tmp_path / "run", "--json").stdout)[0]["error"] < 0.02


@pytest.fixture
def extension_examples():
    """The Python code blocks of docs/extending.md. The registry is restored afterwards."""
    original_registry = {kind: dict(entries) for kind, entries in REGISTRY.items()}
    yield re.findall("```python\n(.*?)```", (DOCS / "extending.md").read_text(), re.DOTALL)
    REGISTRY.update(original_registry)


@pytest.mark.parametrize(
    ("index", "column", "max_value"),
    [(0, "val_worst_miss", 150), (1, "val_error", 0.1), (2, "val_error", 0.1), (3, "error", 0.01)],
)
@pytest.mark.slow
def test_extending_page_example_runs_without_failures(extension_examples, index, column, max_value):
    namespace = {}
    exec(extension_examples[index], namespace)
    assert namespace["run"].status()["failed"] == 0
    assert namespace["run"].front()[column].min() < max_value


def test_network_stage_accepts_a_registered_encoding(extension_examples):
    exec(extension_examples[1].partition("run = ")[0], {})

    def run_pipeline(**network_settings):
        stages = [
            {"kind": "network", "encoding": "bottleneck", **network_settings},
            {"kind": "evolve", "generations": 2},
            {"kind": "train", "steps": 60},
            {"kind": "prune", "sparsity": [0.5]},
        ]
        return ne.run({"stage": stages}, "example:wine", quiet=True)

    run = run_pipeline(narrow=3, rate=0.01)
    model = run.pick()
    assert model.genome == {"wide": 36, "narrow": 3, "rate": 0.01}
    assert model.params == 14 * 36 + 37 * 3 + 4 * 3
    assert run.trials()["failure"].isna().all()
    assert model.val_error < 0.2
    for settings, cause in (({"layers": [4]}, "no `layers`"), ({"wid": 9}, "'wide'"), ({"wide": 99}, "from 8 to 64")):
        with pytest.raises(ne.InputError, match=cause):
            run_pipeline(**settings)


@pytest.mark.slow
def test_a_plugin_reaches_workers_and_a_stored_run_never_imports_it(extension_examples, tmp_path):
    (tmp_path / "custom.py").write_text("".join(code.partition("run = ")[0] for code in extension_examples))
    options = ["--encoding", "bottleneck", "--strategy", "climb", "--set", "trainer=nesterov", "--plugin", "custom"]
    run_cli(
        "search",
        "example:wine",
        *options,
        "--evaluations",
        2,
        "--set=effort=5",
        "--workers",
        1,
        "--out",
        "run",
        cwd=tmp_path,
    )
    assert "--plugin" in run_cli("predict", "run", "example:wine", status=2, cwd=tmp_path).stderr
    assert len(run_cli("predict", "run", "example:wine", "--plugin", "custom", cwd=tmp_path).stdout.split()) == 179


def test_catalog_lists_every_method_with_a_valid_command_and_a_result():
    rows = [
        line.strip("| ").split(" | ") for line in (DOCS / "catalogue.md").read_text().split("\n") if line[:3] == "| `"
    ]
    methods = {entry["name"] for entry in list_entries() if entry["kind"] not in ("encoding", "objective")}
    assert {name.strip("`") for name, *_ in rows} == methods
    for _, _, command, use_case, result in rows:
        assert use_case and result[0].isdigit()
        parse_command(f"{command.strip('`')} {'--data' * command.startswith('`run')} DATA")


def parse_command(line):
    """Raise a usage error unless the command line accepts `line`, which omits the program name."""
    name, *arguments = shlex.split(line, comments=True)
    get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    text = page.read_text()
    for line in re.findall(
        r"(?:^|&& )neuroevo ((?:[^&\n\\]|\\\n)*)", "".join(re.findall("```sh\n(.*?)```", text, re.DOTALL)), re.M
    ):
        parse_command(line.replace("\\\n", ""))
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall("^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]


@pytest.mark.slow
def test_export_and_field_page_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_orders_table().drop(columns="day").to_csv("titanic.csv", index=False)
    (model := run_small_search("titanic.csv", evaluations=2, folds=0).pick()).export("titanic.onnx")
    namespace = {}
    for code in re.findall(
        "```python\n(.*?)```", (DOCS / "export.md").read_text() + (DOCS / "field.md").read_text(), re.DOTALL
    ):
        exec(code, namespace)
    assert namespace["labels"].tolist() == model.predict("titanic.csv").tolist()
    assert namespace["scores"].min() > 0.8
    assert (namespace["answers"] == namespace["y"]).sum() >= 3


def test_readme_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("plant.csv", "new_rows.csv"):
        make_orders_table().eval("PE = size ** 2").to_csv(name, index=False)
    namespace = {
        "my_module": torch.nn.Linear(1, 1),
        "my_score": lambda m: m.bias**2,
        "my_training": lambda g: g["rate"],
    }
    code = (
        read_example("../README.md", "python")
        .replace('time="60s"', "evaluations=1")
        .replace('data="plant.csv"', 'data="plant.csv", evaluations=100')
    )
    exec(code, namespace)
    assert namespace["model"].params <= 5000


def get_docstring_sections(documented):
    """Return the indented body of each section of a docstring, by its heading."""
    return dict(re.findall(r"^(\w+):\n((?:    .*\n)+)", inspect.getdoc(documented) + "\n", re.MULTILINE))


@pytest.mark.parametrize("name", [*PUBLIC_FUNCTION_NAMES, "NeuroevoClassifier", "NeuroevoRegressor"])
def test_docstring_lists_exactly_the_parameters(name):
    documented = getattr(ne, name)
    listed_names = re.findall(r"^    \*{0,2}(\w+): \S", get_docstring_sections(documented)["Args"], re.MULTILINE)
    assert listed_names == list(inspect.signature(documented).parameters)


@pytest.mark.parametrize("name", PUBLIC_FUNCTION_NAMES)
def test_docstring_describes_the_return_value_and_errors(name):
    assert {"Returns", "Raises"} <= get_docstring_sections(getattr(ne, name)).keys()
