"""Reading a results table, as we wrote it or as a spreadsheet saved it again."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import check_format_version
from dropout_decay.data.readers.delimited import HeaderNotFoundError, open_delimited
from dropout_decay.data.readers.streams import damaged, format_suffix, open_bytes
from dropout_decay.search.fit.sweeps import KNOB_COLUMNS, TableLayout, as_results, column_name
from dropout_decay.search.runs.results import FORMAT_VERSION
from dropout_decay.search.runs.rows import Role

REQUIRED = ("cell", "run", "seed", "stage", "params", "unique_tokens", "sampled_tokens", "val_loss")
_COUNTS = ("stage", "params", "unique_tokens", "sampled_tokens")
_FRACTIONS = ("val_loss", "difficulty", *(name for name in KNOB_COLUMNS if name != "batch_size"))
_OPTIONAL_NUMBERS = ("difficulty", "varies_other_knobs", "tokens_per_step", *KNOB_COLUMNS)
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NO_VALUE = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_GROUPED = re.compile(r"\d{1,3}([,.' ])\d{3}(?:\1\d{3})*")


def _missing_columns(path: Path, headings: Iterable[str]) -> InputError:
    missing = [name for name in REQUIRED if name not in map(column_name, headings)]
    return InputError(
        f"{path} has no column {', '.join(missing)}. A results table has: {', '.join(REQUIRED)}. "
        "If they go by other names, give those with --columns, such as val_loss=eval/loss."
    )


def _number(text: str, *, is_whole: bool) -> float:
    """Nothing is ambiguous here: counts have no fraction, and rates and losses never reach a thousand."""
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-")
    if text.lower() in _NO_VALUE:
        return math.nan
    if is_whole and (grouped := _GROUPED.fullmatch(text)):
        return float(text.replace(grouped[1], ""))
    if is_whole and re.fullmatch(r"\d{1,3}(,\d{3})+\.0+", text):
        return float(text.replace(",", ""))
    return float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)


def _read_delimited(path: Path, layout: TableLayout) -> pd.DataFrame:
    def is_header(headings: Sequence[str]) -> bool:
        return len(headings) > 1 and layout.loss_column(headings) is not None

    try:
        with open_bytes(path) as stream, open_delimited(path, stream, is_header, layout.encoding) as table:
            rows = {f"line {line}": [" ".join(cell.split()) for cell in cells] for line, cells in table.rows}
            return pd.DataFrame(list(rows.values()), index=list(rows), columns=table.header, dtype=object)
    except HeaderNotFoundError as error:
        raise _missing_columns(path, error.likely_header) from None


def _read_parquet(path: Path) -> pd.DataFrame:
    with open_bytes(path) as stream:
        try:
            frame: pd.DataFrame = pq.read_table(pa.BufferReader(stream.read())).to_pandas(ignore_metadata=True)
        except pa.ArrowException as error:
            raise damaged(path, error) from error
    return frame.set_axis([f"row {number}" for number in range(1, len(frame) + 1)])


def _texts(column: pd.Series[str]) -> pd.Series[str]:
    return column.astype("string").fillna("")


def _numbers(path: Path, column: pd.Series[str]) -> pd.Series[float]:
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(float)
    parsed, words = {}, _TRUTHS if column.name == "varies_other_knobs" else {}
    for text in (texts := _texts(column)).unique():
        try:
            word = text.lower()
            parsed[text] = words[word] if word in words else _number(text, is_whole=column.name not in _FRACTIONS)
        except ValueError:
            raise InputError(f"{path}, {(texts == text).idxmax()}: {column.name} is {text!r}, not a number.") from None
    return texts.map(parsed).astype(float)


def read_results(path: Path, layout: TableLayout | None = None, notes: list[str] | None = None) -> pd.DataFrame:
    """The table with its columns checked. A loss that is missing or not finite is NaN or infinite."""
    layout = layout or TableLayout()
    frame = _read_parquet(path) if format_suffix(path) in (".parquet", ".pq") else _read_delimited(path, layout)
    frame = frame.rename(columns=column_name)
    if layout.loss_column(map(str, frame)) is None:
        raise _missing_columns(path, frame.columns)
    for name in set(frame.columns[frame.columns.duplicated()]) & {*REQUIRED, *KNOB_COLUMNS, "role"}:
        raise InputError(f"{path} has two columns called {name}. Remove one.")
    frame = as_results(path, frame.loc[:, ~frame.columns.duplicated()], layout, [] if notes is None else notes)
    if not set(REQUIRED) <= set(frame.columns):
        raise _missing_columns(path, frame.columns)
    # A spreadsheet's totals, units and footnotes belong to no run.
    is_blank = frame[["cell", "run", "seed"]].apply(_texts).isin(_NO_VALUE)
    frame = frame[~(_texts(frame["cell"]).str.fullmatch(r"(?i)(grand )?totals?:?") | is_blank.all(axis=1))].copy()

    if "format_version" in frame:
        for version in _numbers(path, frame["format_version"]).dropna().unique():
            check_format_version(path, int(version), FORMAT_VERSION)
    has_rates = "dropout" in frame
    frame = frame.assign(**{name: math.nan for name in _OPTIONAL_NUMBERS if name not in frame})
    for name in dict.fromkeys(("seed", *_COUNTS, *_FRACTIONS, *_OPTIONAL_NUMBERS)):
        frame[name] = _numbers(path, frame[name])
    frame["role"] = _texts(frame["role"]).str.strip().str.lower() if "role" in frame else ""
    rules = {
        "role": (frame["role"].isin(["", *get_args(Role)]), f"one of {', '.join(get_args(Role))}"),
        **{name: (_texts(frame[name]) != "", "given") for name in ("cell", "run")},
        "seed": (frame["seed"] % 1 == 0, "a whole number"),
        **{name: ((frame[name] >= 1) & (frame[name] % 1 == 0), "a whole number from 1") for name in _COUNTS},
        "dropout": (frame["dropout"].between(0, 1, inclusive="left") | (not has_rates), "at least 0 and below 1"),
        "val_loss": (frame["val_loss"] != -math.inf, "a loss"),
        "difficulty": (frame["difficulty"].abs() != math.inf, "finite"),
        "tokens_per_step": (frame["tokens_per_step"].fillna(1).between(1, 2**62), "1 or more"),
        "ramp": (frame["ramp"].fillna(0).between(-1, 1), "from -1 to 1"),
        "varies_other_knobs": (frame["varies_other_knobs"].fillna(0).isin([0, 1]), "True or False"),
    }
    for name, (is_valid, rule) in rules.items():
        if not is_valid.all():
            place = is_valid.index[~is_valid.to_numpy()][0]
            raise InputError(f"{path}, {place}: {name} must be {rule}, not '{frame[name][~is_valid].iloc[0]}'.")
    # A spreadsheet may save run 12 as 12.0 in some rows only.
    frame["run"] = _texts(frame["run"]).str.replace(r"^(\d+)[.,]0$", r"\1", regex=True)
    return frame.astype({"cell": str, "run": str} | dict.fromkeys(("seed", *_COUNTS), "int64")).reset_index(drop=True)
