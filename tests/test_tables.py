"""Each variant of a text table gives the same inputs as the canonical file."""

import numpy as np
import pandas as pd
import pytest
from support import make_orders_table

import neuroevo as ne
from neuroevo import InputError
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.data.readers import sources, text
from neuroevo.data.readers.streams import TableFile
from neuroevo.data.readers.tables import ColumnHints

TABLE = make_orders_table()
CANONICAL_CSV = TABLE.to_csv(index=False)
DAYS = pd.to_datetime(TABLE["day"])


def read_table(path, known=None):
    return sources.read_source(path, known=known)["train"].x


def get_training_rows(source, **settings):
    split = prepare_data(source, None, DataConfig(**settings)).task.splits["train"]
    return np.column_stack([split.x, split.y])


def write_file(tmp_path, content, name="table.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


VARIANTS = {
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "pipes": TABLE.to_csv(index=False, sep="|"),
    "aligned": TABLE.to_string(index=False),
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "byte-order mark": CANONICAL_CSV.encode("utf-8-sig"),
    "utf-16": CANONICAL_CSV.encode("utf-16"),
    "CRLF": CANONICAL_CSV.replace("\n", "\r\n"),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "title": "Orders, all of 2024\n\n" + CANONICAL_CSV,
    "padded title": "Orders of 2024,,,,,,\n,,,,,,\n" + CANONICAL_CSV,
    "empty rows": CANONICAL_CSV.replace("\n", "\n\n,,,,,,\n"),
    "empty columns": CANONICAL_CSV.replace("\n", ",,\n"),
    "units": CANONICAL_CSV.replace("\n", "\n,cm,kg,,,,points\n", 1),
    "total": CANONICAL_CSV + "Total,1.5,9000,,,,2400\n",
    "trailing minus": TABLE.assign(size=TABLE["size"].map(lambda v: f"{-v}-" if v < 0 else v)).to_csv(index=False),
    "full-width letters": CANONICAL_CSV.replace("red", "\uff52\uff45\uff44", 9),
    "trailing periods": CANONICAL_CSV.replace("green", "green.", 9),
    "spaces": CANONICAL_CSV.replace(",", " , "),
    "question marks": TABLE.to_csv(index=False, na_rep="?"),
    "upper case": CANONICAL_CSV.replace("red", "RED", 20),
    "row numbers": TABLE.to_csv(),
    "currency": TABLE.assign(weight=TABLE["weight"].map("${:.2f}".format, na_action="ignore")).to_csv(index=False),
    "day first": TABLE.assign(day=DAYS.dt.strftime("%d/%m/%Y")).to_csv(index=False),
    "month first": TABLE.assign(day=DAYS.dt.strftime("%m/%d/%Y")).to_csv(index=False),
    "month names": TABLE.assign(day=DAYS.dt.strftime("%b %d, %Y")).to_csv(index=False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_format_variant_gives_identical_inputs(tmp_path, variant):
    np.testing.assert_allclose(
        get_training_rows(write_file(tmp_path, VARIANTS[variant])), get_training_rows(TABLE), atol=1e-6
    )


def test_workbook_and_parquet_give_identical_inputs(tmp_path):
    with pd.ExcelWriter(tmp_path / "table.XLSX", engine="openpyxl") as workbook:
        pd.DataFrame({"note": ["see the next sheet"]}).to_excel(workbook, sheet_name="notes")
        TABLE.assign(day=DAYS).to_excel(workbook, sheet_name="data", index=False, startrow=2, startcol=1)
    TABLE.assign(day=DAYS).to_parquet(tmp_path / "table.parquet")
    for name in ("table.XLSX", "table.parquet"):
        np.testing.assert_allclose(get_training_rows(tmp_path / name), get_training_rows(TABLE), atol=1e-6)


def test_headerless_file_keeps_first_row(tmp_path):
    table = read_table(write_file(tmp_path, TABLE.to_csv(index=False, header=False)))
    assert table.shape == TABLE.shape
    assert list(table.columns) == list("0123456")


@pytest.mark.parametrize("header", [True, False])
def test_header_is_detected_in_text_only_table(tmp_path, header):
    text_table = TABLE[["colour", "shop"]]
    assert len(read_table(write_file(tmp_path, text_table.to_csv(index=False, header=header)))) == len(text_table)


def test_empty_cell_does_not_shift_single_headerless_row(tmp_path):
    for row in (",2,3,4", "1,,3,4", "1,2,3,"):
        table = read_table(write_file(tmp_path, row), known=ColumnHints(list("abcd")))
        assert table.to_csv(header=False, index=False).strip() == row


def test_thousands_separator_follows_decimal_mark(tmp_path):
    assert read_table(write_file(tmp_path, 'a,b\n"1,234",0.5\n"2,000",1.25\n'))["a"].tolist() == [1234, 2000]
    assert read_table(write_file(tmp_path, "a;b\n1.234;0,5\n2.000;1,25\n"))["a"].tolist() == [1234, 2000]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        (b"\x89PNG\0\0\x01\x81\x8d" * 9, "not a text table"),
        ("a,a\n1,2\n", "Two columns are named 'a'"),
        ("a\tb\n1,234\t5\n2,345\t6\n", "decimal comma or a thousands separator"),
        (CANONICAL_CSV + "1,2,3,red,2024-01-01,main,7,8\n", "more than 7 cells"),
        (TABLE.assign(size=TABLE["size"].astype(str).mask(TABLE.index == 5, "big")).to_csv(), "row 6 has 'big'"),
        (TABLE.assign(day=DAYS.dt.strftime("%m/0%w/%Y").str.replace("/00/", "/07/")).to_csv(), "day/month"),
        (",".join(map(str, range(20_001))), "limit is 20,000"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_input_error_names_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        get_training_rows(write_file(tmp_path, content))


@pytest.mark.parametrize("header_line", [",0,1,2", "country,2019,2020,2021"])
def test_numeric_header_is_detected(tmp_path, header_line):
    assert len(read_table(write_file(tmp_path, f"{header_line}\nFiji,5.5,3,1\nPeru,2.5,9,4\n"))) == 2


@pytest.mark.parametrize(
    ("content", "known", "row_count"),
    [
        (",x\n0.5,y\n0.1,z\n", "01", 3),
        ("0.5,new\n" + "0.5,x\n" * 12, "01", 13),
        ("0,1,2,3\n1,2,3,4\n", "abcd", 2),
        ("c\nNew York\nSan Jose\n", "cy", 2),
        ("Title\t\t\t\na\tnote\tnote\tB\n1\t1,234\tx\t2\n", "aby", 1),
    ],
)
def test_prediction_input_keeps_every_row(tmp_path, content, known, row_count):
    assert len(read_table(write_file(tmp_path, content), known=ColumnHints(list(known)))) == row_count


def test_prediction_input_uses_training_decimal_mark(tmp_path):
    assert read_table(write_file(tmp_path, "k;z\n5.500;3\n"), known=ColumnHints(["k", "z"], True))["k"][0] == 5500
    assert read_table(write_file(tmp_path, "k;z\n5.500;3.5\n"), known=ColumnHints(["k", "z"], True))["k"][0] == 5.5


def test_unit_suffix_and_unicode_minus_are_parsed(tmp_path):
    table = pd.DataFrame({"length": np.arange(-20, 20) / 4, "y": np.arange(40) % 2})
    for formatted in (table["length"].map("{} mm".format), table["length"].astype(str).str.replace("-", "\u2212")):
        path = write_file(tmp_path, table.assign(length=formatted).to_csv(index=False))
        np.testing.assert_allclose(get_training_rows(path), get_training_rows(table))


def test_title_and_unit_rows_are_distinguished_from_data(tmp_path):
    rows = "".join(f"{n % 3},0.5,{n % 2},{n}.25\n" for n in range(12))
    assert read_table(write_file(tmp_path, f"A report,,,\n{rows}"))["3"].tolist() == [n + 0.25 for n in range(12)]
    assert len(read_table(write_file(tmp_path, f"a,b,c,d\n,-,,-\n{rows}"))) == 12
    assert len(read_table(write_file(tmp_path, f"0,0.5,1,about 3\n{rows}"))) == 13


@pytest.mark.parametrize("text_count", [20, 2], ids=["mostly text", "mostly numeric"])
def test_prediction_is_independent_of_other_rows_in_batch(tmp_path, text_count):
    table = pd.DataFrame({"rate": ["10%", "20%"] * 20 + ["free"] * text_count}).assign(y=lambda t: t["rate"].str[0])
    model = ne.search(write_file(tmp_path, table.to_csv(index=False)), evaluations=1, folds=0, quiet=True).pick()
    assert model.predict(write_file(tmp_path, "rate,n\n10%,1\n20%,2\n")).tolist() == ["1", "2"]


def test_total_row_is_dropped_only_if_it_is_a_sum(tmp_path):
    assert len(read_table(write_file(tmp_path, "brand,a,b\nShell,1,2\nEsso,3,4\nTotal,2,2\n"))) == 3
    assert len(read_table(write_file(tmp_path, "brand,a,b\nShell,1,2\nEsso,3,4\nTotal,4,6\n"))) == 2


def test_width_of_very_wide_table_is_detected(tmp_path):
    file = TableFile(write_file(tmp_path, (",".join(["0.12345678901234567"] * 8000) + "\n") * 3))
    assert text.TextTable(file, text.read_sample_lines(file), ()).width == 8000


def test_oversized_file_is_rejected_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr("neuroevo.data.readers.raw.MAX_VALUES", 1000)
    monkeypatch.delattr(text.TextTable, "_parse_block")
    pd.DataFrame(np.ones((600, 2)), columns=["a", "b"]).to_parquet(tmp_path / "big.parquet")
    for path in (write_file(tmp_path, "a,b\n" + "1,2\n" * 600), tmp_path / "big.parquet"):
        with pytest.raises(ne.InputError, match="the limit is 1,000"):
            read_table(path)


def test_prediction_keeps_last_row_labeled_total(tmp_path):
    path = write_file(tmp_path, "brand,litres,price\nShell,41,\nEsso,35,\nTotal,52,\n")
    [batch] = sources.iterate_batches(path, ColumnHints(["brand", "litres", "price"]))
    assert len(batch.x) == 3
