"""Bit depths, layouts and archives of image files."""

import gzip
import io
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse
from support import run_small_search

import neuroevo as ne
from neuroevo import InputError
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.data.readers import images, sources

RAMP = np.arange(256).reshape(16, 16)
COLOR_RAMP = np.dstack([RAMP, RAMP.T, 255 - RAMP])


def encode_image(pixels, file_format="PNG", **options):
    stream = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(stream, file_format, **options)
    return stream.getvalue()


def encode_pages(pages):
    first, *others = map(Image.fromarray, pages)
    return encode_image(first, "TIFF", save_all=True, append_images=others)


def encode_16_bit_png(pixels):
    """Return a multi-channel 16-bit PNG, which Pillow cannot write."""
    height, width, channel_count = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)


def encode_tiff(pixels, is_compressed=False, is_planar=False):
    """Return a one-strip TIFF in the dtype and byte order of `pixels`, for types that Pillow does not write."""
    height, width, channel_count = np.atleast_3d(pixels).shape
    order, prefix = (">", b"MM") if pixels.dtype.byteorder == ">" else ("<", b"II")
    strip = zlib.compress(pixels.tobytes()) if is_compressed else pixels.tobytes()
    tags = {256: width, 257: height, 258: 8 * pixels.itemsize, 259: 8 if is_compressed else 1}
    tags |= {262: 1 if channel_count == 1 else 2, 273: 8, 277: channel_count, 278: height, 279: len(strip)}
    tags |= {284: 1 + is_planar, 339: 1 + "uif".index(pixels.dtype.kind)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = prefix + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


PNG = encode_image(RAMP.astype(np.uint8))


@pytest.fixture(params=["directory", "zip"])
def write_source(request, tmp_path):
    return lambda files: (write_zip if request.param == "zip" else write_directory)(tmp_path / "data", files)


def write_directory(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def write_zip(path, files):
    with zipfile.ZipFile(
        path := path.with_suffix(path.suffix or ".zip"), "w", zipfile.ZIP_DEFLATED, True, 1
    ) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def create_files(*directories, count=6, suffix=".png"):
    return {f"{directory}/{index}{suffix}": PNG for directory in directories for index in range(count)}


def read_pair(directory, first, second=None):
    return sources.read_source(write_directory(directory, {"a/0.tif": first, "b/0.tif": second or first}))["train"]


def add_alpha(pixels, alpha=65535):
    return np.dstack([pixels, np.broadcast_to(alpha, RAMP.shape)])


HIGH_DEPTH_CASES = {
    "8 bits in 16": (RAMP.astype("u2"), encode_image),
    "10 bits in 16": (4 * RAMP.astype("u2"), encode_image),
    "12 bits in 16": (16 * RAMP.astype("u2"), encode_image),
    "16 bits": (257 * RAMP.astype("u2"), encode_image),
    "16-bit PGM": (3 * RAMP.astype("u2"), lambda pixels: encode_image(pixels, "PPM")),
    "big-endian TIFF": ((3 * RAMP).astype(">u2"), encode_tiff),
    "float32": ((RAMP / 255).astype("f4"), encode_tiff),
    "compressed float32": ((RAMP / 255).astype("f4"), lambda pixels: encode_tiff(pixels, True)),
    "int8": ((RAMP - 128).astype("i1"), encode_tiff),
    "int16": ((8 * RAMP - 1000).astype("i2"), encode_tiff),
    "int32": ((8 * RAMP - 1000).astype("i4"), encode_tiff),
    "uint32": ((2**24 * RAMP).astype("u4"), encode_tiff),
    "RGB PNG": (13 * COLOR_RAMP, encode_16_bit_png),
    "RGBA PNG": (13 * COLOR_RAMP, lambda pixels: encode_16_bit_png(add_alpha(pixels))),
    "LA PNG": (13 * RAMP, lambda pixels: encode_16_bit_png(add_alpha(pixels))),
    "RGB TIFF": ((13 * COLOR_RAMP).astype("<u2"), encode_tiff),
    "big-endian RGB TIFF": ((13 * COLOR_RAMP).astype(">u2"), encode_tiff),
    "compressed RGB TIFF": ((13 * COLOR_RAMP).astype("<u2"), lambda pixels: encode_tiff(pixels, True)),
    "compressed big-endian RGB TIFF": ((13 * COLOR_RAMP).astype(">u2"), lambda pixels: encode_tiff(pixels, True)),
    "compressed big-endian uint16": ((3 * RAMP).astype(">u2"), lambda pixels: encode_tiff(pixels, True)),
    "compressed big-endian int16": ((8 * RAMP - 1000).astype(">i2"), lambda pixels: encode_tiff(pixels, True)),
    "compressed big-endian float32": ((RAMP / 255).astype(">f4"), lambda pixels: encode_tiff(pixels, True)),
    "pages": (np.dstack([RAMP * 3, RAMP.T]).astype("u2"), lambda pixels: encode_pages(np.moveaxis(pixels, 2, 0))),
}


@pytest.mark.parametrize("name", HIGH_DEPTH_CASES)
def test_high_depth_file_keeps_its_values(name, tmp_path):
    pixels, encode = HIGH_DEPTH_CASES[name]
    actual, expected = read_pair(tmp_path, encode(pixels)).x, np.moveaxis(np.atleast_3d(pixels), 2, 0)
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, [expected] * 2)
    with Image.open(tmp_path / "a/0.tif") as image:
        np.testing.assert_array_equal(images.read_image_list([image], expected.shape, "float32").x[0], expected)


def test_tiff_pages_are_channels_and_thumbnails_are_not(tmp_path):
    pages = [RAMP.astype("u1"), RAMP.T.astype("u1")]
    rows = read_pair(tmp_path, encode_pages(pages), encode_pages([*pages, pages[0][::4, ::4]]))
    np.testing.assert_array_equal(rows.x, [pages] * 2)
    assert "2 pages" in rows.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_pages([RAMP.astype("u1")] * 2), "page count"),
        (encode_image(4 * RAMP.astype("u2")), "from 0 to 1020.*ambiguous"),
        (encode_tiff((RAMP / 255).astype("f4")), "from 0 to 1,.*ambiguous"),
        (encode_tiff(np.full((16, 16), np.nan, "f4")), "NaN"),
        (encode_tiff(COLOR_RAMP.astype("u2"), is_planar=True), "separate planes"),
    ],
    ids=["pages", "10 bits", "float", "NaN", "planar"],
)
def test_file_that_would_lose_its_values_is_rejected_by_name(content, message, tmp_path):
    with pytest.raises(InputError, match=message) as error:
        read_pair(tmp_path, PNG, content)
    assert "b/0.tif" in str(error.value)


@pytest.mark.parametrize("scale", [1, 257])
def test_16_bit_file_among_8_bit_files_is_converted(scale, tmp_path):
    rows = read_pair(tmp_path, PNG, encode_image(scale * RAMP.astype("u2")))
    np.testing.assert_array_equal(rows.x[:, 0], [RAMP] * 2)
    assert "'b/0.tif' to 8 bits" in rows.notes[0]


@pytest.mark.parametrize(("level", "expected"), [(255, RAMP), (0, 255 - RAMP)])
def test_drawing_on_transparent_background_stays_visible(level, expected, tmp_path):
    rgba = add_alpha(np.full((16, 16, 3), level), RAMP)
    np.testing.assert_array_equal(read_pair(tmp_path, encode_image(rgba.astype("u1"))).x[0, 0], expected)
    np.testing.assert_allclose(read_pair(tmp_path, encode_16_bit_png(257 * rgba)).x[0, 0], 257 * expected, atol=0.1)


def test_large_jpeg_follows_documented_recipe_for_every_input_type(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    actual = read_pair(tmp_path, encode_image(noise, "JPEG"), encode_image(noise[::-1], "JPEG")).x
    paths = [tmp_path / "a/0.tif", tmp_path / "b/0.tif"]
    loaded = [Image.open(path).convert("RGB") for path in paths]
    expected = np.moveaxis([np.asarray(image.resize((64, 48), Image.BILINEAR)) for image in loaded], 3, 1)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(next(images.iterate_image_batches(tmp_path, (3, 48, 64))).x, expected)
    for image_sources in (paths, loaded):
        np.testing.assert_array_equal(images.read_image_list(image_sources, (3, 48, 64)).x, expected)


def test_model_of_16_bit_files_predicts_identically_for_every_input_type(tmp_path):
    """Training values fit in a byte, and new ones do not."""
    pixels = np.random.default_rng(0).integers(0, 100, (24, 8, 8)).astype("u2")
    pixels[:12, :, :4] += 120
    pixels[12:, :, 4:] += 120
    files = {f"{'right' if i >= 12 else 'left'}/{i:02}.png": encode_image(image) for i, image in enumerate(pixels)}
    options = {"evaluations": 1, "effort": 20, "folds": 0, "limit": "params<1000"}
    model = run_small_search(write_zip(tmp_path / "train", files), **options).pick()
    assert model.val_error == model.test_error == 0
    new_pixels = pixels[10:14] + np.uint16(60)
    directory = write_directory(tmp_path / "new", {f"{i}.png": encode_image(p) for i, p in enumerate(new_pixels)})
    paths, expected = sorted(directory.iterdir()), model.probabilities(new_pixels)
    exported = ne.load_export(model.export(tmp_path / "model.onnx"))
    for source in (directory, paths, [Image.open(path).copy() for path in paths]):
        np.testing.assert_allclose(model.probabilities(source), expected, rtol=1e-5)
        np.testing.assert_allclose(exported.probabilities(source), expected, rtol=1e-2)
    with pytest.raises(InputError, match="Scale them alike"):
        model.predict([Image.new("L", (8, 8))])


def test_test_directory_is_decoded_like_training_images(tmp_path):
    test_files = dict.fromkeys(["a/0.png", "b/0.png"], encode_image(257 * RAMP.T.astype("u2")))
    train_directory = write_directory(tmp_path / "train", create_files("a", "b"))
    task = prepare_data(train_directory, write_directory(tmp_path / "test", test_files), DataConfig()).task
    np.testing.assert_array_equal(task.splits["test"].x[:, 0], [RAMP.T] * 2)


def test_jpeg_aliases_are_read_and_skipped_files_are_reported(write_source):
    files = create_files("left") | create_files("plum", suffix=".JFIF") | create_files("pear", suffix=".heic")
    files = {name: encode_image(RAMP.astype("u1") // (i + 1), "JPEG") for i, name in enumerate(files)}
    prepared = prepare_data(write_source(files | {"left/notes.txt": b""}), None, DataConfig())
    assert sorted(prepared.preprocessing.target.labels) == ["left", "plum"]
    assert sum(map(len, prepared.task.splits.values())) == 12
    assert "Skipped files that have no image suffix: 7 ('.heic', '.txt')." in prepared.notes
    assert "Skipped directories that contain no readable image: 'pear'." in prepared.notes


@pytest.mark.parametrize(
    ("directories", "expected_counts", "unlabeled_directory"),
    [
        ("train/a/images train/b/images val/images", {"train": 12}, "val/"),
        ("train/a train/b test/unknown", {"train": 12}, "test/"),
        ("set/train/a set/train/b set/valid set/test/a", {"train": 12, "test": 6}, "valid/"),
        ("x_train/x_train/a x_train/x_train/b x_test/x_test/a x_test/x_test/b", {"train": 12, "test": 12}, None),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_pred/seg_pred", {"train": 12}, "seg_pred/"),
        ("train/images/a train/images/b val/images/b test/test", {"train": 12, "val": 6}, "test/"),
        ("train/a/images train/b/images val/b/images", {"train": 12, "val": 6}, None),
    ],
)
def test_layout_gives_expected_splits(directories, expected_counts, unlabeled_directory, write_source):
    splits = sources.read_source(write_source(create_files(*directories.split())))
    assert {split: len(rows) for split, rows in splits.items()} == expected_counts
    for split, rows in splits.items():
        assert all(split in name and f"/{label}/" in name for name, label in zip(rows.files, rows.y, strict=True))
        assert set(rows.y) <= {"a", "b"}
    notes = splits["train"].notes
    assert f"no labels in {unlabeled_directory!r}: 6" in notes[0] if unlabeled_directory else not notes


@pytest.mark.parametrize(
    ("directories", "message"),
    [("train test", "for each class"), ("train/a train/b bus/c", "outside the class"), ("a", "single class")],
)
def test_layout_without_classes_is_rejected(directories, message, write_source):
    with pytest.raises(InputError, match=message):
        sources.read_source(write_source(create_files(*directories.split())))


@pytest.mark.parametrize("template", ["{}/{}.PNG", "./{}/{}.png", "/my set/{}/{}.png", "set\\{}\\{}.Png"])
def test_zip_member_names_are_normalized(template, tmp_path):
    files = {template.format(label, index): PNG for label in ("cafXX", "tea") for index in range(2)}
    files |= dict.fromkeys(["__MACOSX/tea/._0.png", "tea/Thumbs.db", "desktop.ini", ".DS_Store", "tea/._1.png"], b"x")
    path = write_zip(tmp_path / "DATA.ZIP", files)
    path.write_bytes(path.read_bytes().replace(b"cafXX", "café".encode()))  # UTF-8 without its flag, as on macOS.
    rows = sources.read_source(path)["train"]
    assert (list(rows.y), list(rows.notes)) == (["café", "café", "tea", "tea"], [])


def assert_rejected_before_expansion(source, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            sources.read_source(source)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("declared_size", "message"), [(2**25, "not an image"), (2**31, "expands to 2,147,483,648"), (100, "CRC")]
)
def test_large_zip_member_is_not_expanded(declared_size, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a/0.png", PNG)
        archive.writestr("b/0.png", bytes(2**25))
        archive.getinfo("b/0.png").file_size = declared_size
    assert_rejected_before_expansion(tmp_path / "data.zip", message)


def test_pixel_count_is_checked_before_decoding(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 0, 0, 0, 0)
    content = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    assert_rejected_before_expansion(write_zip(tmp_path / "data", {"a/0.png": PNG, "b/0.png": content}), "81,000,000")


def test_image_count_is_checked_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr("neuroevo.data.readers.raw.MAX_VALUES", 1000)
    monkeypatch.setattr(images, "decode_file", lambda *_: pytest.fail("An image was decoded."))
    assert_rejected_before_expansion(write_zip(tmp_path / "data", create_files("a", "b")), "the limit is 1,000")


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({"x": ((3_000_000, 32, 32), "u1")}, "3,072,000,000 input values"),
        (dict.fromkeys(["x_train", "x_test"], ((1_000_000, 32, 32), "u1")), "2,048,000,000 input values"),
        ({"x": ((1000, 30_000), "u1")}, "30,000 columns"),
        ({"x": ((10, 2), "u1"), "y": ((10**9,), "u1")}, "10 inputs, but the targets"),
        ({"x": ((1000, 2), "<U100000000")}, "expands to 800,000,000,000 bytes"),
    ],
)
def test_npz_is_checked_by_its_headers(headers, message, tmp_path):
    files = {}
    for name, (shape, dtype) in headers.items():
        stream = io.BytesIO()
        np.lib.format.write_array_header_1_0(stream, {"descr": dtype, "fortran_order": False, "shape": shape})
        files[f"{name}.npy"] = stream.getvalue()
    assert_rejected_before_expansion(write_zip(tmp_path / "data.npz", files), message)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"train-images": (10, 8, 8)}, "does not match the shape"),
        (dict.fromkeys(["train-images", "t10k-images"], (1_000_000, 32, 32)), "2,048,000,000 input values"),
        ({"train-images": (2**15, 32, 32), "train-labels": (10,)}, "32,768 inputs, but the targets"),
    ],
)
def test_gzipped_idx_is_checked_by_its_headers(shapes, message, tmp_path):
    body = gzip.compress(bytes(2**25), 1)
    for name, shape in shapes.items():
        header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
        (tmp_path / f"{name}-idx{len(shape)}-ubyte.gz").write_bytes(gzip.compress(header) + body)
    assert_rejected_before_expansion(tmp_path, message)


@pytest.mark.parametrize(
    "convert",
    [sparse.csr_matrix, sparse.coo_array, sparse.lil_array, lambda x: pd.DataFrame(x).astype(pd.SparseDtype(float, 0))],
    ids=["csr", "coo", "lil", "pandas"],
)
def test_sparse_input_equals_dense_input(convert):
    x = np.random.default_rng(0).normal(size=(60, 4)).clip(min=0)
    actual = prepare_data((convert(x[:, :3]), convert(x[:, 3:])), None, DataConfig()).task.splits["train"]
    expected = prepare_data((x[:, :3], x[:, 3:]), None, DataConfig()).task.splits["train"]
    np.testing.assert_array_equal(actual.x, expected.x)
    np.testing.assert_array_equal(actual.y, expected.y)


def test_model_predicts_sparse_matrix():
    x = np.random.default_rng(0).normal(size=(60, 3)).clip(min=0)
    model = run_small_search((sparse.csr_matrix(x), x[:, 0] > 0), evaluations=1, folds=0).pick()
    np.testing.assert_array_equal(model.probabilities(sparse.csr_matrix(x)), model.probabilities(x))


@pytest.mark.parametrize(("shape", "message"), [((10**6, 10**4), "sparse matrix"), ((1000, 10**5), "100,000 columns")])
def test_large_sparse_matrix_is_rejected_before_conversion(shape, message):
    assert_rejected_before_expansion((sparse.coo_array(shape), np.broadcast_to(0, shape[0])), message)
