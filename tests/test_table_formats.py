"""Each format, layout and encoding of a table gives the table's values."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

import neuroevo as ne
from neuroevo import InputError
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.data.readers import sources, streams
from neuroevo.data.readers.tables import ColumnHints

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "width": RNG.normal(10, 1, 60).round(2),
        "mass": RNG.normal(50, 5, 60).round(2),
        "kind": RNG.choice(["raw", "ripe"], 60),
    }
)
CSV, BODY = TABLE.to_csv(index=False), TABLE.to_csv(index=False, header=False)
KIND_FIRST = TABLE[["kind", "width", "mass"]].to_csv(index=False)
ARFF = "% Fruit\n@relation fruit\n@attribute width numeric\n@attribute mass real\n@attribute kind {raw,ripe}\n@data\n"


def write_file(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def make_zip(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def make_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    workbook.save(content := io.BytesIO())
    return content.getvalue()


def make_ods(row_count, column_count):
    """Return a sheet in which one stored value is repeated."""
    namespaces = "".join(
        f' xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table")
    )
    content = (
        f'<office:document-content{namespaces}><office:body><office:spreadsheet><table:table table:name="data">'
        f'<table:table-row table:number-rows-repeated="{row_count}"><table:table-cell office:value-type="float" '
        f'office:value="2.5" table:number-columns-repeated="{column_count}"/></table:table-row>'
        '<table:table-row table:number-rows-repeated="1000000"><table:table-cell table:number-columns-repeated="1024"/>'
        "</table:table-row></table:table></office:spreadsheet></office:body></office:document-content>"
    )
    members = {"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "META-INF/manifest.xml": "<manifest/>"}
    return make_zip(members | {"content.xml": content})


def read_rows(path, **settings):
    return sources.read_source(path, DataConfig(**settings))["train"]


def assert_values_equal(table, expected=TABLE):
    assert {name: table[name].tolist() for name in expected} == expected.to_dict("list")


FILES = {
    "table.csv.gz": gzip.compress(CSV.encode()),
    "table.CSV.BZ2": bz2.compress(CSV.encode()),
    "table.jsonl.xz": lzma.compress(TABLE.to_json(orient="records", lines=True).encode()),
    "table.json": TABLE.to_json(orient="records", indent=1),
    "table.parquet.gz": gzip.compress(TABLE.to_parquet()),
    "csv.zip": make_zip({"data/table.csv": CSV, "README.txt": "Fruit", "__MACOSX/data/._table.csv": "\0"}),
    "workbook.zip": make_zip({"table.xlsx": make_workbook(data=[TABLE.columns, *TABLE.to_numpy()])}),
    "table.arff": ARFF + BODY + "% End\n",
    "strings.arff": ARFF.replace("{raw,ripe}", "string") + BODY.replace("raw", "'raw'"),
    "footnote.csv": KIND_FIRST + "Measured in the packing hall\n",
    "padded_footnotes.csv": KIND_FIRST + ",,\nNotes,,\n* Provisional,,\n",
    "footnote_with_comma.csv": CSV + "Source: survey, 2024\n",
    "comment.csv": KIND_FIRST.replace("\nripe", "\n# A new batch\nripe", 2),
    "fenced.csv": f"```csv\n{KIND_FIRST}```\n",
    "one_unit.csv": "width,mass,kind\n-,$,\n" + BODY,
    "one_long_unit.csv": "width,mass,kind\n,grams,\n" + BODY,
    "group_names.csv": "Size,,Other\nwidth,mass,kind\n" + BODY,
    "repeated_group_names.csv": "Size,Size,Other\nwidth,mass,kind\n" + BODY,
    "title_with_comma.csv": "Fruit, 2024\n" + CSV,
    "trailing_separators.csv": "width,mass,kind\n" + BODY.replace("\n", ",\n"),
    "some_trailing_separators.csv": CSV.replace("ripe\n", "ripe,,\n", 5),
    "merged_header.xlsx": make_workbook(data=[["Size", None, "kind"], ["width", "mass", None], *TABLE.to_numpy()]),
    "numbered_header.xlsx": make_workbook(data=[[None, 1, 2], TABLE.columns, *TABLE.to_numpy()]),
    "numbered_header.csv": "1,2,3\n" + CSV,
}


@pytest.mark.parametrize("name", FILES)
def test_file_gives_table_for_training_and_prediction(tmp_path, name):
    path = write_file(tmp_path, name, FILES[name])
    table = read_rows(path).x
    assert sorted(table) == sorted(TABLE)
    assert_values_equal(table)
    # These comment rows could be data rows, so prediction does not skip them.
    if name not in ("padded_footnotes.csv", "footnote_with_comma.csv", "one_long_unit.csv"):
        assert_values_equal(next(sources.iterate_batches(path, ColumnHints(list(table)))).x)


@pytest.mark.parametrize("separator", ["\t", " ", ","])
@pytest.mark.parametrize("row_names", [range(1, 61), [f"plot{index}" for index in range(60)]], ids=["numbers", "text"])
def test_header_without_cell_for_row_names_is_aligned(tmp_path, separator, row_names):
    content = TABLE.set_axis(row_names).to_csv(sep=separator, index_label=False, quoting=2)
    path = write_file(tmp_path, "table.txt", content)
    assert_values_equal(read_rows(path).x)
    assert [column.name for column in prepare_data(path, None, DataConfig()).preprocessing.inputs.columns] == [
        "width",
        "mass",
    ]


def test_unnamed_class_column_is_located_or_rejected(tmp_path):
    for content, name in ((KIND_FIRST.replace("kind,", ""), "unnamed 0"), (CSV.replace(",kind", ""), "unnamed 2")):
        assert_values_equal(read_rows(write_file(tmp_path, "a.csv", content)).x, TABLE.rename(columns={"kind": name}))
    with pytest.raises(InputError, match="header has 2 cells, but the rows have 3"):
        read_rows(write_file(tmp_path, "a.csv", "a,b\n" + "1.5,2.5,3.5\n" * 20))


def test_repeated_names_take_their_group_as_prefix(tmp_path):
    path = write_file(tmp_path, "a.csv", "left,,right,,y\nx,z,x,z,\n" + "1.5,2,3,4,5\n" * 9)
    assert list(read_rows(path).x) == ["left x", "left z", "right x", "right z", "y"]


def test_numbers_aligned_with_spaces_before_tab(tmp_path):
    content = "".join(f'{width:<8} {mass:>8}\t"{kind} crate"\n' for width, mass, kind in TABLE.to_numpy())
    expected = TABLE.assign(kind=TABLE["kind"] + " crate").set_axis(list("012"), axis=1)
    assert_values_equal(read_rows(write_file(tmp_path, "a.data", content)).x, expected)


def test_short_rows_keep_their_order(tmp_path):
    content = 'a,b,c\n1,2,"x\ny"\n\n3,4\n  \n5,6,z\n7\n8,9,z\n' + "1,1,z\n" * 9
    table = read_rows(write_file(tmp_path, "a.csv", content)).x.head(5)
    assert table.to_csv(index=False) == 'a,b,c\n1,2,"x\ny"\n3,4,\n5,6,z\n7,,\n8,9,z\n'


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_matches_the_dumped_matrix(tmp_path, zero_based):
    x, y = RNG.integers(0, 3, (30, 4)) / 2, RNG.choice([-1, 1], 30)
    dump_svmlight_file(x, y, str(path := tmp_path / "data.txt"), zero_based=zero_based)
    table = read_rows(path).x
    np.testing.assert_array_equal(table, np.column_stack([x, y]))
    new = next(sources.iterate_batches(write_file(tmp_path, "new.txt", "1 1:7 2:8\n"), ColumnHints(list(table)))).x
    assert new.iloc[0].tolist() == ([0, 7, 8, 0, 1] if zero_based else [7, 8, 0, 0, 1])


@pytest.mark.parametrize(
    ("encoding", "names", "labels", "settings"),
    [
        ("cp1252", "width mass kind", "café tea", {}),
        ("cp1251", "ширина масса сорт", "сырой спелый", {}),
        ("gb18030", "宽度 重量 等级", "优良 合格", {}),
        ("cp932", "幅 重さ 等級", "良品 不良", {}),
        ("cp1250", "šířka váha třída", "čerstvé zkažené", {"text_encoding": "windows-1250"}),
    ],
)
def test_legacy_encoding_is_decoded_and_reported(tmp_path, encoding, names, labels, settings):
    expected = TABLE.replace(["raw", "ripe"], labels.split()).set_axis(names.split(), axis=1)
    rows = read_rows(write_file(tmp_path, "a.csv", expected.to_csv(index=False).encode(encoding)), **settings)
    assert_values_equal(rows.x, expected)
    assert all(word in rows.notes[0] for word in (encoding, "text_encoding", *names.split()))


@pytest.mark.parametrize("word", ["âge", "città", "à", "août"])
@pytest.mark.parametrize("is_in_header", [True, False])
def test_isolated_accent_is_decoded_as_windows_1252(tmp_path, word, is_in_header):
    expected = TABLE.rename(columns={"mass": word}) if is_in_header else TABLE.replace(["raw", "ripe"], [word, "tea"])
    path = write_file(tmp_path, "a.csv", expected.to_csv(index=False).encode("cp1252"))
    assert_values_equal(read_rows(path).x, expected)


@pytest.mark.parametrize("name", ["na.csv", "decimals.csv", "nominal.arff"])
def test_run_stored_with_older_reader_predicts_and_rejects_resume_without_loss(tmp_path, name):
    stored_directory = Path(__file__).parent / "stored" / "format-1-readers"
    recorded = json.loads((stored_directory / "expected.json").read_text())
    data_path, expected = stored_directory / name, recorded["runs"][name]
    run_directory = shutil.copytree(data_path.with_suffix(""), tmp_path / "run")

    def read_run_files():
        return {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()}

    original_files = read_run_files()
    with pytest.raises(InputError, match=r"different run.*data.*new --out"):
        ne.search(data_path, out=run_directory, evaluations=2, **recorded["options"])
    assert read_run_files() == original_files
    model = ne.load(run_directory).pick()
    probabilities = model.probabilities(data_path)
    assert (model.labels, len(probabilities)) == (expected["labels"], 60)
    np.testing.assert_allclose(probabilities[:4], expected["probabilities"], atol=1e-4)


def test_sheet_is_reported_and_selected(tmp_path):
    rows = [TABLE.columns, *TABLE.to_numpy()]
    path = write_file(tmp_path, "a.xlsx", make_workbook(clean=rows[:41], raw=rows))
    assert "sheet 'raw', not 'clean'" in read_rows(path).notes[0]
    assert [len(read_rows(path, sheet=sheet)) for sheet in (None, "clean", 0, 1)] == [60, 40, 40, 60]
    with pytest.raises(InputError, match="Did you mean 'clean'"):
        read_rows(path, sheet="claen")


def test_empty_padding_of_ods_sheet_is_not_counted(tmp_path):
    assert read_rows(write_file(tmp_path, "a.ods", make_ods(12, 3))).x.to_numpy().tolist() == [[2.5] * 3] * 12


def test_parquet_index_binary_nested_and_time_columns(tmp_path):
    times = pd.date_range("2024-01-01", periods=60, freq="90min", name="date")
    table = TABLE.set_axis(times).assign(at=times.time, blob=[b"\xff\xfe", b"\x80"] * 30, tags=[[1, 2]] * 60)
    table.to_parquet(path := tmp_path / "a.parquet")
    inputs = prepare_data(path, None, DataConfig(target="kind")).preprocessing.inputs
    columns = {column.name: column for column in inputs.columns}
    assert (columns["date"].kind, columns["blob"].kind) == ("date", "text")
    assert columns["at"].parse_cells(table["at"])[:3].tolist() == [0, 1.5, 3]
    assert inputs.dropped == {"tags": "a list or a nested record"}
    from_path, from_frame = (
        next(sources.iterate_batches(source, ColumnHints(inputs.layouts[0]))) for source in (path, table)
    )
    np.testing.assert_array_equal(inputs.encode(from_path), inputs.encode(from_frame))


def test_directory_of_parquet_parts_is_read_in_order(tmp_path):
    for index in range(12):
        TABLE[5 * index : 5 * index + 5].to_parquet(tmp_path / f"part.{index}.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert_values_equal(read_rows(tmp_path).x)
    assert_values_equal(pd.concat(rows.x for rows in sources.iterate_batches(tmp_path, ColumnHints(list(TABLE)))))


@pytest.mark.parametrize(
    ("name", "content", "settings", "cause"),
    [
        ("a.csv", CSV.replace(",raw", ',"raw', 1), {}, "quotation mark"),
        ("a.csv", CSV, {"sheet": "clean"}, "needs a workbook"),
        ("a.csv", CSV, {"categorical": ["knid"]}, "Did you mean 'kind'"),
        ("a.csv", CSV.replace("raw", "cré").encode("cp1252"), {"text_encoding": "utf-8"}, "not valid utf-8"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-40], {}, "Cannot read"),
        ("a.zip", make_zip({"train.csv": CSV, "test.csv": CSV}), {}, "several tables"),
        ("a.jsonl", '{"a": 1, "tags": [1, 2]}\n' * 20, {}, "'tags' holds lists"),
        ("a.arff", ARFF + "{0 1, 2 raw}\n", {}, "sparse ARFF"),
        ("a.libsvm", "1 1:1 999999999:1\n", {}, "limit is 20,000"),
        ("a.xlsx", make_workbook(data=[["a", "b"], *[[]] * 5000, [None] * 5000 + [1]]), {}, "spans 5,002 rows"),
        ("a.ods", make_ods(9000, 900), {}, "spans 9,000 rows and 900 columns"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_input_error_names_the_cause(tmp_path, name, content, settings, cause):
    with pytest.raises(InputError, match=cause):
        read_rows(write_file(tmp_path, name, content), **settings)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip", "a.xlsx", "a.jsonl.gz"])
def test_expansion_is_rejected_without_allocating_the_content(tmp_path, monkeypatch, name):
    monkeypatch.setattr(streams, "MAX_EXPANDED_BYTES", 2**20)
    content = b"0," * 2**23
    path = write_file(tmp_path, name, gzip.compress(content) if name.endswith("gz") else make_zip({"a.csv": content}))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="expands to more than"):
            read_rows(path)
        assert tracemalloc.get_traced_memory()[1] < len(content) / 4
    finally:
        tracemalloc.stop()
