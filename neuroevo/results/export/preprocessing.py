"""Conversion of fitted preprocessing to the JSON that `InferenceModule` applies without neuroevo."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from neuroevo.data.columns import CYCLE_DAYS, Column, DateColumn, TextColumn, convert_to_days
from neuroevo.data.preprocessing import ImageInputs, Preprocessing, TableInputs
from neuroevo.data.readers.cells import (
    MISSING_TOKENS,
    NON_NUMERIC_TOKENS,
    TIME_OF_DAY_UNIT,
    mask_values,
    parse_na_values,
)
from neuroevo.data.targets import ClassificationTarget

_SCALED_NUMBER, _MISSING_INDICATOR, _CATEGORY_INDICATOR, _PERIODIC = range(4)  # Values of `InferenceModule.kind`.
_MAX_FLOAT = sys.float_info.max
_FEATURE_DEFAULTS = {"low": -_MAX_FLOAT, "high": _MAX_FLOAT, "median": 0, "tail": 0, "mean": 0, "deviation": 1}
_FEATURE_DEFAULTS |= {"level": -2, "opposite": -2, "frequency": 0, "phase": 0}  # No category has the code -2.
_BOOLEAN_SPELLINGS = ("false", "true", "no", "yes", "0", "1")


def serialize_preprocessing(preprocessing: Preprocessing) -> dict[str, object]:
    """Return the content of an export's preprocessing.json."""
    inputs, target = preprocessing.inputs, preprocessing.target
    if isinstance(target, ClassificationTarget):
        serialized: dict[str, object] = {"labels": target.labels}
    else:
        targets = getattr(target, "parts", [target])
        serialized = {"units": [each.deviation for each in targets], "origins": [each.mean for each in targets]}
    if isinstance(inputs, ImageInputs):
        return serialized | {"inputs": {"mean": inputs.mean, "deviation": inputs.deviation}}
    return serialized | _serialize_table_inputs(inputs)


def _serialize_table_inputs(inputs: TableInputs) -> dict[str, object]:
    features = [
        {**_FEATURE_DEFAULTS, "column": index, **feature}
        for index, column in enumerate(inputs.columns)
        for feature in _iterate_features(column)
    ]
    buffers: dict[str, object] = {name: [feature[name] for feature in features] for name in features[0]}
    na_words, na_numbers, na_dates = parse_na_values(inputs.na_values or [])
    if padded_length := len(na_numbers) + len(na_dates):
        na_by_kind = {"number": na_numbers.tolist(), "date": convert_to_days(na_dates, None)[0].tolist(), "text": []}
        kinds = (inputs.columns[int(feature["column"])].kind for feature in features)
        buffers["na_values"] = [(na_by_kind[kind] + [_MAX_FLOAT] * padded_length)[:padded_length] for kind in kinds]
    return {
        "columns": [
            {
                "name": column.name,
                "kind": column.kind,
                "codes": get_category_codes(column, inputs.na_values),
                "unit": getattr(column, "unit", ""),
            }
            for column in inputs.columns
        ],
        "layouts": inputs.layouts,
        "no_number": [*MISSING_TOKENS, *NON_NUMERIC_TOKENS, *na_words],
        "clock_unit": TIME_OF_DAY_UNIT,
        "text_encoding": inputs.text_encoding or "utf-8",
        "inputs": buffers,
    }


def get_category_codes(column: Column, na_values: Sequence[float | str] | None = None) -> dict[str, int]:
    """Return the category code of each likely spelling in a text column, or {} for any other column.

    ONNX cannot fold case, so the case variants of each category are listed.
    """
    if not isinstance(column, TextColumn):
        return {}
    words = {*column.spellings, *column.levels, *MISSING_TOKENS, "NaN", *_BOOLEAN_SPELLINGS, *map(str, na_values or ())}
    words |= {f"{word}.0" for word in words if word.removeprefix("-").isdecimal()}
    transforms = (str, str.strip, str.lower, str.upper, str.title, str.capitalize)
    spellings = sorted({transform(word) for word in words for transform in transforms})
    codes = column.parse_cells(mask_values(pd.DataFrame({"word": spellings}), na_values)["word"])
    return {spelling: int(code) for spelling, code in zip(spellings, codes, strict=True) if code >= 0}


def _iterate_features(column: Column) -> Iterator[Mapping[str, float]]:
    """Yield the non-default parameters of each input feature that is computed from `column`."""
    if isinstance(column, TextColumn):
        binary = {"opposite": 1} if len(column.levels) == 2 else {}
        yield from ({"kind": _CATEGORY_INDICATOR, "level": level, **binary} for level in range(column.input_count))
        return
    scaling = column.scaling.model_dump(exclude={"tail_scale"})
    scaling |= {"kind": _SCALED_NUMBER, "tail": column.scaling.tail_scale or 0}
    if isinstance(column, DateColumn):
        yield scaling | {"low": column.span[0], "high": column.span[1]}
        for cycle in column.cycles:
            for phase in (0, math.pi / 2):
                yield {"kind": _PERIODIC, "frequency": math.tau / CYCLE_DAYS[cycle], "phase": phase}
    else:
        yield scaling
        if column.flags_missing:
            yield {"kind": _MISSING_INDICATOR}
