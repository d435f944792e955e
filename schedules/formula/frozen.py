"""A formula in a file, with a record of what it was fitted on and how sure the fit was."""

import base64
import json
import math
import struct
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import check_format_version, content_hash, read_settings, write_text
from dropout_decay.base.record import Record
from dropout_decay.schedules.formula.terms import BUILT_IN_TERMS, PUBLISHED, Formula, term_values
from dropout_decay.schedules.schedule import Stage, grows


class Interval(Record):
    """A 95% bootstrap interval."""

    estimate: float
    low: float
    high: float


class RateIntervals(Record):
    name: str
    rates: tuple[Interval, ...]
    """By stage."""
    knobs: dict[str, tuple[Interval, ...]] = {}  # noqa: RUF012


class FormScore(Record):
    terms: tuple[str, ...]
    regret: float
    """Nats of predicted final loss above a left-out cell's best: the mean of `regret_leaving_out`."""
    regret_leaving_out: dict[str, float]
    """By what was left out: "cells", and "sizes" and "corpora" where there were enough."""
    is_chosen: bool


class NextCell(Record):
    """Results tables count tokens, so its steps per stage are `steps_factor` times those of the cell `like`."""

    params: int
    first_cap: int
    tokens_per_stage: int
    like: str
    steps_factor: float


class FitSummary(Record):
    forms: tuple[FormScore, ...]
    coefficients: dict[str, Interval]
    """Dropout's under their terms' names, and another knob's under KNOB.TERM."""
    rates: tuple[RateIntervals, ...]
    """Of each fitted cell, then of the reference protocol."""
    next_cell: NextCell | None = None


FORMAT_VERSION = 2
# As near as 2,048 is to 2,000 is no extrapolation.
_NEAR_ENOUGH = 1.05
_ONLY_GROWING = (
    'This corpus is fixed, but the formula has seen only growing ones, and would lose to a static rate. Use "tuned".'
)
SHIPPED_FOLDER = Path(__file__).with_name("shipped")
SHIPPED = ("published", *sorted(path.stem for path in SHIPPED_FOLDER.glob("*.json")))
# The published formula has no record of its fit, so the models and stages of its experiments stand in.
_PUBLISHED_STAGES = [
    Stage(params, 250_000 * 2**index, 2_048_000 * (index + 1), index + 1, 5)
    for params in (16_252_928, 17_367_040)
    for index in range(5)
]


class CorpusRecord(Record):
    """A bare results table gives only the name. Text that cells read as different tokens has no one fingerprint."""

    name: str
    fingerprint: str | None = None
    identity: str | None = None
    passages: str = ""
    lines: str | None = None
    """Each is a sample of hashes, as `pack_hashes` writes it. Version 1 sampled no lines, nor text without spaces."""
    files: str | None = None
    """A hash of the files that the text was drawn from."""


def pack_hashes(hashes: Sequence[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(hashes)}Q", *hashes)).decode()


def unpack_hashes(packed: str | None) -> list[int]:
    return [value for (value,) in struct.iter_unpack("<Q", base64.b64decode(packed or ""))]


class CellRecord(Record):
    name: str
    stages: tuple[Stage, ...]
    seeds: tuple[int, ...]
    n_runs: int
    model: str | None = None
    corpus_fingerprint: str | None = None
    protocol_fingerprint: str | None = None


class Look(Record):
    """A candidate was tested on these seeds of this corpus's claim half."""

    candidate: str
    corpus: str
    identity: str | None
    seeds: tuple[int, ...]
    attempt: int


class Provenance(Record):
    """What a candidate has seen."""

    cells: tuple[CellRecord, ...] = ()
    corpora: tuple[CorpusRecord, ...] = ()
    looks: tuple[Look, ...] = ()
    """The claims that had been made before it was."""
    notes: tuple[str, ...] = ()
    """What must be said beside any verdict on it."""


class FrozenFormula(Provenance):
    """The published formula, whose fit is not ours, has no cells or corpora."""

    formula: Formula
    input_ranges: dict[str, tuple[float, float]] = {}  # noqa: RUF012
    explained_variance: float | None = None
    summary: FitSummary | None = None
    versions: dict[str, str] = {}  # noqa: RUF012
    holdouts: tuple[dict[str, Any], ...] = ()
    """The comparisons that a shipped formula was released with."""
    own_terms: dict[str, tuple[float, ...]] = {}  # noqa: RUF012
    """What each of a user's terms gave in the cells' stages, since the file cannot hold its code."""

    @model_validator(mode="after")
    def _own_terms_are_unchanged(self) -> Self:
        found = own_term_values(self.own_terms, self.cells)
        for name, values in self.own_terms.items():
            if not all(map(partial(math.isclose, abs_tol=1e-9), values, found.get(name, ()), strict=False)):
                raise ValueError(f"the term {name!r} is not what it was when this formula was frozen. Run `fit` again.")
        return self

    def save(self, path: Path) -> None:
        content = {"format_version": FORMAT_VERSION, "formula": None, **self.model_dump(mode="json")}
        if not self.own_terms:
            del content["own_terms"]
        write_text(path, json.dumps({"content_hash": content_hash(content), **content}, indent=2) + "\n")

    def notes_for(self, stages: Sequence[Stage], subject: str) -> list[str]:
        """All that a user of the formula in these stages should be told."""
        notes, formula = self.extrapolation_notes(stages, subject), self.formula
        if not self.fits(stages):
            notes.append(f"{subject}: {_ONLY_GROWING}")
        if not formula.coefficients:
            notes.append(f"{subject}: the formula holds no dropout rate, so a run under it has none.")
        if batch_size := formula.knob_values(stages).get("batch_size"):
            notes.append(f"{subject}: its other settings are for a batch size of {batch_size}, which is yours to set.")
        return notes

    def fits(self, stages: Sequence[Stage]) -> bool:
        """Not if they repeat a fixed corpus, and it has seen only growing ones."""
        has_only_grown = bool(self.input_ranges) and all(grows(cell.stages) for cell in self.cells)
        return grows(stages) or stages[-1].sampled_tokens <= stages[-1].unique_tokens or not has_only_grown

    def check_fits(self, stages: Sequence[Stage]) -> None:
        if not self.fits(stages):
            raise InputError(_ONLY_GROWING)

    def extrapolation_notes(self, stages: Sequence[Stage], subject: str) -> list[str]:
        """A note if `stages` take any input outside the range that was fitted."""
        phrases, basis = [], "fitted" if self.cells else "tested"
        for name, (low, high) in input_ranges(stages, self.formula.terms).items():
            fitted_low, fitted_high = self.input_ranges.get(name, (low, high))
            if low * _NEAR_ENOUGH < fitted_low or high > fitted_high * _NEAR_ENOUGH:
                phrases.append(f"{name} is {_span(low, high)}, {basis} on {_span(fitted_low, fitted_high)}")
        note = f"{subject}: outside the range that the formula was {basis} on: {'; '.join(phrases)}."
        return [note] if phrases else []


def own_term_values(names: Iterable[str], cells: Sequence[CellRecord]) -> dict[str, tuple[float, ...]]:
    stages = [stage for cell in cells for stage in cell.stages]
    return {
        name: tuple(value for (value,) in term_values([name], stages)) for name in names if name not in BUILT_IN_TERMS
    }


def _span(low: float, high: float) -> str:
    ends = dict.fromkeys(f"{end:,.0f}" if end >= 100 else f"{end:.3g}" for end in (low, high))
    return " to ".join(ends)


def input_ranges(stages: Sequence[Stage], terms: Collection[str] = ()) -> dict[str, tuple[float, float]]:
    """`stages` are of one run, or of several one after another."""
    inputs: dict[str, list[float]] = {
        "params": [stage.params for stage in stages],
        "unique_tokens": [stage.unique_tokens for stage in stages],
        "params / unique_tokens": [stage.params / stage.unique_tokens for stage in stages],
        "sampled_tokens / unique_tokens": [stage.sampled_tokens / stage.unique_tokens for stage in stages],
    }
    if "log-batch" in terms:
        inputs["tokens_per_step"] = [stage.tokens_per_step for stage in stages if stage.tokens_per_step]
    if "log-params" in terms or "log-tokens" in terms:
        lasts = [(stages[at + 1 - of.number], of) for at, of in enumerate(stages) if of.number == of.n_stages <= at + 1]
        inputs["total_tokens"] = [last.sampled_tokens for _, last in lasts]
        inputs["last_prefix / first_prefix"] = [last.unique_tokens / first.unique_tokens for first, last in lasts]
    return {name: (min(values), max(values)) for name, values in inputs.items() if values}


def formula_name(source: str | Path) -> str:
    """What a formula's schedule is called in tables."""
    path = Path(source).expanduser()
    return path.resolve().name if source not in SHIPPED and path.is_dir() else path.stem


def load_formula(source: str | Path) -> FrozenFormula:
    """Read a shipped name, a formula file, or the output folder that holds one."""
    if source == "published":
        return FrozenFormula(formula=PUBLISHED, input_ranges=input_ranges(_PUBLISHED_STAGES))
    path = SHIPPED_FOLDER / f"{source}.json" if source in SHIPPED else Path(source).expanduser()
    path = path / "formula.json" if path.is_dir() else path
    try:
        content = read_settings(path, json.loads)
        recorded_hash = content.pop("content_hash")
        is_intact = recorded_hash == content_hash(content)
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot read the formula {path} ({error.strerror}). Give a file that `fit` or `calibrate` "
            f"wrote, or a shipped name: {', '.join(SHIPPED)}."
        ) from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is cut short, or is not a frozen formula. Run `fit` with another --out.") from error
    check_format_version(path, content.pop("format_version", None), FORMAT_VERSION)
    if not is_intact:
        raise InputError(
            f"{path} does not match its content hash: it was edited or damaged after it was frozen. "
            "Restore it, or run `fit` again."
        )
    try:
        return FrozenFormula(**content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
