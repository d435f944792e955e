"""Other programs' tables, with a row for each run: Optuna's `trials_dataframe`, or a Weights & Biases export."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pandas as pd
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.base.record import Record
from dropout_decay.data.corpus import check_encoding
from dropout_decay.schedules.knobs import KNOBS

SIZES = ("params", "unique_tokens", "sampled_tokens")
KNOB_COLUMNS = (*(name for name, knob in KNOBS.items() if not knob.parts), "batch_size")
_NAMEABLE = (
    "cell",
    "run",
    "seed",
    "stage",
    *SIZES,
    *KNOB_COLUMNS,
    "val_loss",
    "corpus",
    "role",
    "state",
    "difficulty",
    "tokens_per_step",
)
_BY_STAGE = ("dropout", "weight_decay", "unique_tokens", "sampled_tokens")
_USUAL_NAMES = {"run": ("number", "id"), "lr": ("learning_rate",), "dropout": ("rate",)}
_PREFIXES = re.compile(r"^(params_|user_attrs_|config[._]|summary[._])(?=.)")
# Any other run's loss is from before its end.
_FINISHED = ("complete", "finished")


def column_name(heading: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(heading).strip().lower())


def _as_table(given: Any) -> Any:
    """The command line gives a list of NAME=A,B."""
    if isinstance(given, str | list | tuple):
        pairs = [str(text).partition("=") for text in ([given] if isinstance(given, str) else given)]
        for text, *_ in (pair for pair in pairs if not pair[2]):
            raise ValueError(f"write NAME=VALUE, not {text!r}.")
        given = {name: value.split(",") for name, _, value in pairs}
    if not isinstance(given, Mapping):
        return given
    flat = {
        f"{name}:{key}": of for name, inner in given.items() if isinstance(inner, Mapping) for key, of in inner.items()
    }
    flat |= {name: of for name, of in given.items() if not isinstance(of, Mapping)}
    return {
        name: list(of) if isinstance(of, Iterable) and not isinstance(of, str) else [of] for name, of in flat.items()
    }


class TableLayout(Record):
    encoding: Annotated[str, AfterValidator(check_encoding)] = "utf-8-sig"
    columns: Annotated[dict[str, tuple[str, ...]], BeforeValidator(_as_table)] = Field(default_factory=dict)
    """For each of our columns, the table's own heading, or one for each stage."""
    sizes: Annotated[dict[str, tuple[float, ...]], BeforeValidator(_as_table)] = Field(default_factory=dict)
    """Under NAME, or under CELL:NAME for one cell alone."""

    @model_validator(mode="after")
    def _names_are_ours(self) -> Self:
        sized = [name.rpartition(":")[2] for name in self.sizes]
        for flag, names, known in (("columns", self.columns, _NAMEABLE), ("sizes", sized, SIZES)):
            for name in set(names) - set(known):
                raise ValueError(f"--{flag} does not take {name!r}. {suggestion(name, known)}")
        for name in (name for name, of in self.columns.items() if len(of) != 1 and name not in _BY_STAGE):
            raise ValueError(f"{name} is one column. Only {', '.join(_BY_STAGE)} may have one for each stage.")
        return self

    def loss_column(self, headings: Iterable[str]) -> str | None:
        names = list(map(column_name, headings))
        wanted = column_name(self.columns.get("val_loss", ["val_loss"])[0])
        found = [name for name in names if wanted in (name, _PREFIXES.sub("", name))]
        if not found and "val_loss" not in self.columns:
            found = [name for name in names if re.fullmatch("values?(_.+)?", name)]  # Optuna's
        return found[0] if len(set(found)) == 1 else None

    def size(self, cell: str, name: str) -> tuple[float, ...] | None:
        return self.sizes.get(f"{cell}:{name}", self.sizes.get(name))


def _sources(path: Path, frame: pd.DataFrame, layout: TableLayout) -> dict[str, list[str]]:
    """For each of our columns that the table has, its headings."""
    headings = {_PREFIXES.sub("", name): name for name in frame.columns} | {name: name for name in frame.columns}
    found = {}
    for name in _NAMEABLE:
        if name in layout.columns:
            for heading in (of for of in layout.columns[name] if column_name(of) not in headings):
                raise InputError(
                    f"{path} has no column {heading!r}. {suggestion(column_name(heading), map(str, frame))}"
                )
            found[name] = [headings[column_name(heading)] for heading in layout.columns[name]]
        elif usual := [of for of in (name, *_USUAL_NAMES.get(name, ())) if of in headings]:
            found[name] = [headings[usual[0]]]
    return found | {"val_loss": [str(layout.loss_column(map(str, frame)))]}


def _listed(value: Any) -> list[Any]:
    """A cell may hold a value for each stage, which a CSV has as text."""
    if isinstance(value, str) and re.fullmatch(r"[\[(].*[\])]", value.strip()):
        return re.findall(r"[^\s,()\[\]]+", value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _by_stage(path: Path, place: object, run: dict[str, list[Any]]) -> list[dict[str, Any]]:
    n_stages = max(map(len, run.values()))
    for name, values in run.items():
        if len(values) != n_stages and (len(values) != 1 or name == "sampled_tokens"):
            cure = "sampled_tokens, counted from the run's start" if name == "sampled_tokens" else name
            raise InputError(f"{path}, {place}: the run has {n_stages} stages. Give as many values of {cure}.")
    rows = [{name: of[min(at, len(of) - 1)] for name, of in run.items()} | {"stage": at + 1} for at in range(n_stages)]
    return [row | {"val_loss": None} for row in rows[:-1]] + rows[-1:]


def as_results(path: Path, frame: pd.DataFrame, layout: TableLayout, notes: list[str]) -> pd.DataFrame:
    """The table under our names, with a row for each run and stage, and without the runs that did not finish."""
    sources = _sources(path, frame, layout)
    for name in sources.keys() & {key.rpartition(":")[2] for key in layout.sizes}:
        raise InputError(f"{path} has its own {name}, so --sizes cannot set it. Leave it out.")
    if "state" in sources:
        states = frame[sources["state"][0]].astype("string").fillna("").str.strip().str.lower()
        if not (is_finished := states.isin(_FINISHED) | (states == "")).all():
            counts = ", ".join(f"{count} {state}" for state, count in states[~is_finished].value_counts().items())
            notes.append(f"{path}: left out the rows of runs that did not finish ({counts}).")
        frame = frame[is_finished]
    if "stage" in sources:
        frame = frame.assign(**{name: frame[headings[0]] for name, headings in sources.items()})
        for name in SIZES if layout.sizes and "cell" in frame else ():
            given = [layout.size(str(cell), name) or (float("nan"),) for cell in frame["cell"]]
            stages = pd.to_numeric(frame["stage"], errors="coerce").fillna(1).astype(int)
            by_row: Any = [
                of[0] if len(of) == 1 else dict(enumerate(of, 1)).get(at) for of, at in zip(given, stages, strict=True)
            ]
            frame = frame if name in sources else frame.assign(**{name: by_row})
        return frame
    rows, places = [], []
    for place, row in zip(frame.index, frame.to_dict("records"), strict=True):
        run = {"seed": [0], "run": [place]} | {
            name: [of for at in headings for of in _listed(row[at])] if name in _BY_STAGE else [row[headings[0]]]
            for name, headings in sources.items()
        }
        # Runs of one size are one cell, and a table that states no sizes is one.
        stated = ["-".join(map(str, run[name])) for name in ("corpus", *SIZES) if name in run]
        cell = str(run.setdefault("cell", ["/".join([path.name.partition(".")[0], *stated])])[0])
        for name in (name for name in SIZES if name not in run):
            if not (values := layout.size(cell, name) or layout.size(path.name.partition(".")[0], name)):
                raise InputError(
                    f"{path} has no column {name}. Name it with --columns, or give --sizes {cell}:{name}=N."
                )
            run[name] = list(values)
        rows += (staged := _by_stage(path, place, run))
        places += [place] * len(staged)
    return pd.DataFrame(rows, index=places, columns=None if rows else list(_NAMEABLE))
