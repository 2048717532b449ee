"""A format-1 run on image files resumes with the decoder that it started with, without naming it."""

import json

import numpy as np
import pytest
from PIL import Image
from support import make_bar_images

import neuroevo as ne

SETTINGS_BY_PIPELINE = {"search": {"effort": 2, "folds": 0, "limit": "flops<=200k"}, "gan": {"effort": 2, "islands": 1}}


@pytest.fixture
def image_directory(tmp_path):
    """16-bit PNG files, whose pixel values depend on the decoder."""
    for index, (image, label) in enumerate(zip(*make_bar_images(side=8), strict=True)):
        (class_directory := tmp_path / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.astype(np.uint16) * 100 + index).save(class_directory / f"{index}.png")
    return tmp_path / "images"


def downgrade_manifest(run_directory):
    """Remove the keys of run.json that format 1 lacks."""
    manifest = json.loads((path := run_directory / "run.json").read_text())
    del manifest["problem"], manifest["settings"]["data"]["pixel_type"]
    path.write_text(json.dumps(manifest | {"format": 1}))


@pytest.mark.parametrize("pipeline", SETTINGS_BY_PIPELINE)
def test_cli_and_api_resume_a_format_1_image_run(pipeline, image_directory, tmp_path, command):
    run_directory, settings = tmp_path / "run", SETTINGS_BY_PIPELINE[pipeline]

    def count_trials_after_launch(**options):
        return len(ne.run(pipeline, image_directory, out=run_directory, quiet=True, **settings, **options).trials())

    first_count = count_trials_after_launch(evaluations=1, pixel_type="legacy")
    downgrade_manifest(run_directory)
    assignments = [f"--set={name}={value}" for name, value in settings.items()]
    command(pipeline, image_directory, *assignments, "--evaluations=2", "--workers=0", "--out", run_directory)
    assert first_count < len(ne.load(run_directory).trials()) < count_trials_after_launch(evaluations=3)
    with pytest.raises(ne.InputError, match="pixel_type was 'legacy'"):
        count_trials_after_launch(evaluations=4, pixel_type="float32")
