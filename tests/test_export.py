"""Exported models agree with their source, and prediction handles raw inputs."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import SCRIPT_INJECTION, make_bar_images, make_injection_table, run_small_search

import neuroevo as ne
from neuroevo.data.readers import text
from neuroevo.results.export import inference


def run_onnx_session(path, rows):
    """Run an export with ONNX Runtime alone, with the inputs that docs/export.md specifies."""
    import onnxruntime

    def convert_column(cells, input_type):
        if input_type == "tensor(string)":
            return cells.astype("string").fillna("").to_numpy(object)
        return (cells.astype("datetime64[s]").astype("int64") if cells.name == "day" else cells).to_numpy(float)

    session = onnxruntime.InferenceSession(path)
    return session.run(
        None, {i.name: convert_column(rows[i.name.removesuffix(" (input)")], i.type) for i in session.get_inputs()}
    )


@pytest.fixture
def rows():
    table = make_injection_table()
    table.loc[:2, "=1+1"] = ["mauve", "RED", None]
    return table


def test_onnx_export_maps_raw_columns_to_labels(injection_run, rows, tmp_path, command):
    command("export", injection_run.path, "--to", onnx_path := tmp_path / "model.onnx")
    model = injection_run.pick()
    for batch in (rows, rows[:1]):
        labels, probabilities = run_onnx_session(onnx_path, batch)
        assert labels.tolist() == model.predict(batch).tolist()
        np.testing.assert_allclose(probabilities, model.probabilities(batch), atol=1e-5)
    assert b"site-packages" not in onnx_path.read_bytes()
    rows.iloc[:, ::-1].to_csv(tmp_path / "rows.csv", sep=";", decimal=",", index=False)
    assert (
        len({command("predict", source, tmp_path / "rows.csv").out for source in (onnx_path, injection_run.path)}) == 1
    )


def test_pytorch_export_is_standalone_and_its_source_has_no_user_text(injection_run, rows, tmp_path):
    model = injection_run.pick("ensemble")
    directory = model.export(tmp_path / "model")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    source = (directory / "model.py").read_text()
    assert not any(snippet in source for snippet in ("import neuroevo", "from neuroevo", "alert", "1+1", "SystemExit"))
    assert SCRIPT_INJECTION not in (directory / "README.md").read_text()
    process = subprocess.run(
        [sys.executable, directory / "model.py", tmp_path / "rows.csv"], capture_output=True, check=True
    )
    (directory / "model.py").write_text("raise SystemExit")
    assert (
        json.loads(process.stdout) == model.predict(rows).tolist() == ne.load_export(directory).predict(rows).tolist()
    )


def test_exports_support_images_and_several_targets(tmp_path):
    import onnxruntime

    images, labels = make_bar_images()
    x = np.random.default_rng(0).normal(size=(80, 3))
    x[:, 1] = 1
    for name, data, options in (
        ("images", (images, labels), {"encoding": "graph"}),
        ("x", (x, x[:, ::2] * [1, 50]), {}),
    ):
        model = run_small_search(data, evaluations=1, folds=0, limit="flops<2m", **options).pick()
        onnx_predictions = onnxruntime.InferenceSession(model.export(tmp_path / f"{name}.onnx")).run(
            None, {name: data[0]}
        )[0]
        np.testing.assert_allclose(onnx_predictions, model.predict(data[0]), atol=1e-3)
        standalone_model = runpy.run_path(model.export(tmp_path / name) / "model.py")["load"]()
        np.testing.assert_allclose(standalone_model.predict(data[0]), onnx_predictions, atol=1e-3)


@pytest.mark.parametrize(
    ("target_columns", "expected_metric"),
    [(0, "the RMSE. "), ([0, 1], "the RMSE in standard deviations of each target")],
)
def test_model_card_states_the_unit_of_the_error(tmp_path, target_columns, expected_metric):
    x = np.random.default_rng(0).normal(size=(80, 3))
    model = run_small_search((x, 50 * x[:, target_columns]), evaluations=1, folds=0).pick()
    assert expected_metric in (model.export(tmp_path / "model") / "README.md").read_text()


def test_export_rejects_unrelated_directory_and_mismatched_predictions(injection_run, tmp_path, monkeypatch):
    (tmp_path / "model.json").write_text('{"format": "unrelated"}')
    with pytest.raises(ne.InputError, match="neither an empty directory nor an export"):
        injection_run.pick().export(tmp_path)
    monkeypatch.setattr(
        inference.InferenceModule, "forward", lambda self, raw: self.network(-self.preprocess_rows(raw)).double()
    )
    with pytest.raises(ne.InputError, match="nothing was written"):
        injection_run.pick().export(tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.json"]


def test_batched_prediction_matches_unbatched_and_late_error_keeps_the_output(
    injection_run, rows, tmp_path, monkeypatch, command
):
    rows.assign(note="two\nlines").to_csv(path := tmp_path / "rows.csv", index=False)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 3000)
    command("predict", injection_run.path, path, "--probabilities", "--out", out := tmp_path / "out.csv")
    actual, model = pd.read_csv(out), injection_run.pick()
    assert len(list(model.iterate_raw_batches(path))) > 5
    assert actual.pop("prediction").tolist() == [label.replace("=", "'=") for label in model.predict(rows)]
    assert list(actual) == [f"probability_{label}" for label in model.labels]
    np.testing.assert_allclose(actual, model.probabilities(rows), atol=1e-6)
    previous_content = out.read_bytes()
    rows.assign(weight=[*rows["weight"][:-1], "heavy"]).to_csv(path, index=False)
    assert "row 240 has 'heavy'" in command("predict", injection_run.path, path, "--out", out, "--force", status=2).err
    assert out.read_bytes() == previous_content


def test_unseen_category_raises_a_warning(injection_run, rows):
    with pytest.warns(UserWarning, match="'mauve', unseen in training"):
        injection_run.pick().predict(rows)


def test_infeasible_model_is_not_exported_by_default(command):
    run = run_small_search("example:diabetes", limit="error<=1%", evaluations=1, folds=0)
    assert "No model meets error<=0.01" in command("export", run.path, "--to", "never.onnx", status=2).err


def test_single_image_is_accepted_as_array_file_or_pillow_image(tmp_path):
    images, labels = make_bar_images()
    model = run_small_search((images, labels), evaluations=1).pick()
    Image.fromarray(images[0]).save(file := tmp_path / "0.png")
    for image in (images[0], Image.open(file), [file], [Image.open(file).convert("RGB")]):
        np.testing.assert_array_equal(model.probabilities(image), model.probabilities(images[:1]))
