"""Image directories, IDX files and image arrays as training data."""

import gzip
import shutil

import numpy as np
import pytest
from PIL import Image
from support import make_bar_images, run_small_search

from neuroevo import InputError
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.data.readers import sources

IMAGES, LABELS = make_bar_images()
CLASS_NAMES = np.array(["across", "down", "none"])


def write_class_directories(directory, images=IMAGES, labels=LABELS):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / CLASS_NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / CLASS_NAMES[label] / f"{index:03}.png")
    return directory


def test_directory_and_zip_preserve_pixels(tmp_path):
    directory = write_class_directories(tmp_path / "outer" / "bars")
    (directory / "across" / "._000.png").write_text("AppleDouble metadata")
    (directory / "notes.txt").write_text("not an image")
    order = np.argsort(LABELS, kind="stable")
    for source in (directory, shutil.make_archive(tmp_path / "bars", "zip", tmp_path / "outer")):
        rows = sources.read_source(source)["train"]
        np.testing.assert_array_equal(rows.x[:, 0], IMAGES[order])
        np.testing.assert_array_equal(rows.y, CLASS_NAMES[LABELS[order]])


def test_split_directories_define_splits(tmp_path):
    write_class_directories(tmp_path / "seg_Train", IMAGES[:60], LABELS[:60])
    write_class_directories(tmp_path / "test", IMAGES[60:], LABELS[60:])
    splits = prepare_data(tmp_path, None, DataConfig()).task.splits
    assert {name: len(split) for name, split in splits.items()} == {"train": 51, "val": 9, "test": 30}


def test_size_mode_and_orientation_are_normalized(tmp_path):
    directory = write_class_directories(tmp_path)
    Image.new("RGBA", (40, 30), "red").save(directory / "none" / "x1.PNG")
    Image.fromarray(IMAGES[0].astype(np.uint16) * 257).save(directory / "none" / "x2.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(IMAGES[0])).save(directory / "none" / "x3.png", exif=exif)
    images = sources.read_source(directory)["train"].x
    assert images.shape == (93, 3, 10, 10)
    assert images[-3, :, 0, 0].tolist() == [255, 0, 0]
    np.testing.assert_array_equal(images[-2:, 0], [IMAGES[0]] * 2)


@pytest.mark.parametrize("byte_count", [0, 60])
def test_error_names_corrupt_image(tmp_path, byte_count):
    corrupt_path = write_class_directories(tmp_path) / "down" / "004.png"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=r"down/004\.png"):
        sources.read_source(tmp_path)


def test_idx_files_are_read_by_split(tmp_path):
    def encode_idx(array):
        return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()

    for prefix, rows in (("train", slice(60)), ("t10k", slice(60, None))):
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(IMAGES[rows])))
        (tmp_path / f"{prefix}-labels.idx1-ubyte").write_bytes(encode_idx(LABELS[rows]))
    splits = sources.read_source(tmp_path)
    np.testing.assert_array_equal(splits["test"].x[:, 0], IMAGES[60:])
    np.testing.assert_array_equal(splits["train"].y, LABELS[:60])


def test_channels_last_array_is_transposed():
    color_images = np.stack([IMAGES, IMAGES // 2, IMAGES // 3], axis=1)
    np.testing.assert_array_equal(
        sources.read_source((color_images.transpose(0, 2, 3, 1), LABELS))["train"].x, color_images
    )


def test_image_model_predicts_class_directory_names(tmp_path):
    model = run_small_search(write_class_directories(tmp_path), evaluations=3, effort=8).pick()
    assert (model.predict(tmp_path / "down") == "down").mean() > 0.8
    assert (model.predict(IMAGES) == CLASS_NAMES[LABELS]).mean() > 0.8
    with pytest.raises(InputError, match="shape"):
        model.predict(IMAGES[:, :5])
    with pytest.raises(InputError, match="Scale them alike"):
        model.predict(IMAGES / 255)
