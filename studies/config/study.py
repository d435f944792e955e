"""A study: everything that a job needs to know, from a TOML file or a preset."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.base.files import check_format_version, read_settings
from dropout_decay.base.record import Record, Whole, checked_table
from dropout_decay.data.corpus import NAMED_CORPORA, Corpus
from dropout_decay.data.readers.iterables import is_documents, save_documents
from dropout_decay.model.protocol import FEWEST_TOKEN_IDS, Positive, Protocol, Seed, Seeds
from dropout_decay.schedules.families.family import Rate
from dropout_decay.schedules.formula.frozen import SHIPPED
from dropout_decay.schedules.formula.terms import check_form
from dropout_decay.schedules.knobs import KNOBS, formula_knobs
from dropout_decay.search.settings import SearchSettings
from dropout_decay.studies.claims.statistics import LEAST_GAIN, planned_looks
lazy from dropout_decay.data.tokens.tokenizer import Tokenizer

FORMAT_VERSION = 1
PRESET_FOLDER = Path(__file__).with_name("presets")


def _as_text(given: Any) -> Any:
    return str(given) if isinstance(given, Path) else given


def _as_texts(given: Any) -> Any:
    listed = [given] if isinstance(given, str | Path) else given
    return list(map(_as_text, listed)) if isinstance(listed, list | tuple) else given


# One text stands for a list of one.
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]


_FIRST_CLAIM_SEED = 1001


def _as_seeds(given: Any) -> Any:
    """The command line gives a list."""
    words = [given] if isinstance(given, str) else given
    if isinstance(words, list | tuple) and "auto" in words:
        if len(words) > 1:
            raise ValueError("give auto or a list of seeds, not both.")
        return "auto"
    return TypeAdapter(Seeds).validate_python(given)


class HoldoutSettings(Record):
    corpora: Texts = ()
    models: Texts = ()
    seeds: Annotated[Seeds | Literal["auto"], BeforeValidator(_as_seeds)] = (1001, 1002, 1003, 1004, 1005)
    max_seeds: Whole = Field(default=16, ge=2, le=1000)
    spent_seeds: tuple[Seed, ...] = ()
    least_gain: float = Field(default=LEAST_GAIN, gt=0)
    dropout_rates: tuple[Rate, ...] = Field(default=(0.16,), min_length=1)
    selection_seeds: Positive = 2
    protocol: dict[str, Any] = Field(default_factory=dict)

    @property
    def claim_seeds(self) -> list[int]:
        """All that may be used."""
        return list(
            range(_FIRST_CLAIM_SEED, _FIRST_CLAIM_SEED + self.max_seeds) if self.seeds == "auto" else self.seeds
        )

    @property
    def looks(self) -> list[int]:
        return planned_looks(self.max_seeds) if self.seeds == "auto" else [len(self.seeds)]


class PublishedLoss(Record):
    mean: float
    sd: float | None = None


class Published(Record):
    corpus: str
    losses: dict[str, PublishedLoss]
    """By schedule name, or "best_static"."""


def _checked_schedule(given: Any) -> Any:
    """A list of rates, or a table of knobs."""
    types: dict[str, Any] = {
        name: tuple[float, ...] if of.by_stage or of.parts else float for name, of in KNOBS.items()
    }
    table = {"dropout": given} if isinstance(given, list | tuple) else given
    knobs = checked_table(table, types | {"dropout": tuple[Rate, ...]})
    if "dropout" not in knobs:
        raise ValueError("dropout is missing.")
    return knobs


class FitSettings(Record):
    forms: tuple[tuple[str, ...], ...] | None = Field(default=None, min_length=1)
    knobs: Texts | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _terms_and_knobs_exist(self) -> Self:
        for name in set(self.knobs or ()) - formula_knobs().keys():
            raise ValueError(f"a formula cannot hold {name!r}. {suggestion(name, formula_knobs())}")
        for form in self.forms or ():
            check_form(form)
        return self


class RunSettings(Record):
    models: Texts = ()
    seeds: Seeds = (1, 2, 3)
    dropout_rates: tuple[Rate, ...] | None = None
    anchor_decays: Texts = ()
    schedules: dict[str, Annotated[dict[str, Any], BeforeValidator(_checked_schedule)]] = Field(default_factory=dict)
    formulas: Texts | None = None
    published: Published | None = None


def _with_tokenizers_vocabulary(fields: dict[str, Any]) -> dict[str, Any]:
    protocol = fields.get("protocol", {})
    stated = protocol.model_dump(exclude_unset=True) if isinstance(protocol, Protocol) else protocol
    if not (isinstance(fields.get("tokenizer"), str | Path) and isinstance(stated, Mapping)) or "vocab_size" in stated:
        return fields
    vocab_size = max(Tokenizer.load(str(fields["tokenizer"])).vocab_size, FEWEST_TOKEN_IDS)
    return fields | {"protocol": {**stated, "vocab_size": vocab_size}}


def with_documents_saved(fields: dict[str, Any], cache_dir: Path | None = None) -> dict[str, Any]:
    """A study's fields, with the path of a file in place of each corpus that was given as its documents."""

    def save(given: Any) -> Any:
        if not is_documents(given):
            return given
        # A stream whose order is kept may be endless.
        enough = _enough_characters(fields) if fields.get("keep_order") else None
        return save_documents(given, fields.get("text_column"), cache_dir, enough)

    def in_table(table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        saved = {key: save(table[key]) for key in ("corpus", "corpora") if key in table}
        if isinstance(saved.get("corpora"), list | tuple):
            saved["corpora"] = list(map(save, saved["corpora"]))
        return table | saved

    tables = {key: in_table(fields[key]) for key in ("holdout",) if key in fields}
    if isinstance(fields.get("cells"), list | tuple):
        tables["cells"] = list(map(in_table, fields["cells"]))
    return dict(in_table(fields)) | tables


def _enough_characters(fields: dict[str, Any]) -> int:
    sizes = Study(**{key: fields[key] for key in ("protocol",) if key in fields})
    holdout = fields.get("holdout")
    changes: list[dict[str, Any]] = [
        {},
        *fields.get("cells", ()),
        holdout.get("protocol", {}) if isinstance(holdout, dict) else {},
    ]
    protocols = [sizes.protocol.replace(**{key: of[key] for key in of if key != "corpus"}) for of in changes]
    return (1 << 26) + 32 * max(of.stream_token_caps[-1] + of.val_tokens for of in protocols)


class Study(Record):
    name: str = "study"
    corpus: Texts = ()
    use_cached_data: bool = False
    encoding: str = "utf-8-sig"
    text_column: str | None = None
    keep_order: bool = False
    tokenizer: Annotated[str, BeforeValidator(_as_text)] | None = None
    protocol: Protocol = Field(default_factory=Protocol)
    cells: tuple[dict[str, Any], ...] = ()
    search: SearchSettings = Field(default_factory=SearchSettings)
    fit: FitSettings = Field(default_factory=FitSettings)
    holdout: HoldoutSettings = Field(default_factory=HoldoutSettings)
    run: RunSettings = Field(default_factory=RunSettings)

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**with_documents_saved(_with_tokenizers_vocabulary(fields)))

    @model_validator(mode="after")
    def _protocols_are_valid(self) -> Self:
        self.run_protocols()
        self.holdout_protocols()
        for number in range(len(self.cells)):
            self._cell_protocol(number)
        return self

    def _changed_protocol(self, place: str, changes: Mapping[str, Any]) -> Protocol:
        try:
            return self.protocol.replace(**changes)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None

    def _cell_protocol(self, index: int) -> Protocol:
        changes = {key: value for key, value in self.cells[index].items() if key != "corpus"}
        return self._changed_protocol(f"cells #{index + 1}", changes)

    def _for_each_model(self, place: str, models: tuple[str, ...], changes: Mapping[str, Any]) -> list[Protocol]:
        listed = [{"model": model} for model in models] or [{}]
        protocols = [self._changed_protocol(place, {**changes, **model}) for model in listed]
        if len({protocol.shape.name for protocol in protocols}) < len(protocols):
            raise InputError(f"{place}: {list(models)} names a model twice.")
        return protocols

    def run_protocols(self) -> list[Protocol]:
        return self._for_each_model("models", self.run.models, {})

    def holdout_protocols(self) -> list[Protocol]:
        return self._for_each_model("holdout", self.holdout.models, self.holdout.protocol)

    def open_corpus(self, sources: Any = None) -> Corpus:
        """The study's own corpus, or other sources read with the same encoding and column."""
        texts = _as_texts(self.corpus if sources is None else sources)
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise InputError(f"A corpus is a path or a list of paths, not {sources!r}.")
        if not texts and not self.use_cached_data:
            raise InputError(
                "No corpus is given. Pass --corpus with a file, a folder, a glob or one of "
                f"{', '.join(NAMED_CORPORA)}; or pass --use-cached-data."
            )
        if not texts and self.tokenizer:
            raise InputError("--use-cached-data reads tokens with the tokenizer beside them. Leave --tokenizer out.")
        return Corpus(tuple(texts), self.encoding, self.text_column, self.keep_order, self.tokenizer)

    def search_cells(self) -> list[tuple[Corpus, Protocol]]:
        cells = [(self.open_corpus(cell.get("corpus")), self._cell_protocol(i)) for i, cell in enumerate(self.cells)]
        if len({(corpus, protocol.fingerprint) for corpus, protocol in cells}) < len(cells):
            raise InputError("Two of the study's cells are the same. Remove one.")
        return cells or [(self.open_corpus(), self.protocol)]

    def holdout_cells(self, *, optional: bool = False) -> list[tuple[Corpus, Protocol]]:
        """Every corpus with every model; if `optional`, none unless the study names either."""
        if optional and not (self.holdout.corpora or self.holdout.models):
            return []
        corpora = [self.open_corpus(source) for source in dict.fromkeys(self.holdout.corpora)] or [self.open_corpus()]
        return [(corpus, protocol) for corpus in corpora for protocol in self.holdout_protocols()]

    def to_toml(self, paths_from: Path | None = None) -> str:
        """With `paths_from`, relative paths are made absolute, so that the file works wherever it is saved."""
        content = self.model_dump(mode="json", exclude_none=True)
        protocols = [*map(self._cell_protocol, range(len(self.cells))), self.holdout_protocols()[0]]
        for changes, protocol in zip([*content["cells"], content["holdout"]["protocol"]], protocols, strict=True):
            changes |= protocol.model_dump(mode="json", include=set(changes))  # as they were understood
        if paths_from:
            _anchor_paths(content, paths_from)
        return tomli_w.dumps({"format_version": FORMAT_VERSION, **content})


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESET_FOLDER.glob("*.toml"))


def _anchor_paths(content: dict[str, Any], folder: Path) -> None:
    """Paths in a file are relative to that file, wherever the command is run."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(item) for item in value]
        is_path = isinstance(value, str) and value.strip() and value not in (*NAMED_CORPORA, *SHIPPED)
        return str(folder / Path(value).expanduser()) if is_path else value

    def tables(parent: Any, key: str) -> list[dict[str, Any]]:
        found = parent.get(key)
        return [table for table in (found if isinstance(found, list) else [found]) if isinstance(table, dict)]

    choosers = tables(content, "search")
    choosers += [
        table for of in choosers for knobs in tables(of, "knobs") for name in knobs for table in tables(knobs, name)
    ]
    options = [table for chooser in choosers for table in tables(chooser, "options")]
    for key, holders in {
        "corpus": [content, *tables(content, "cells")],
        "corpora": tables(content, "holdout"),
        "formulas": tables(content, "run"),
        "formula": options,
        "start": tables(content, "search"),
    }.items():
        for table in holders:
            if key in table:
                table[key] = anchored(table[key])
    # Otherwise it is a name on the Hub.
    if isinstance(name := content.get("tokenizer"), str) and (name.endswith(".json") or Path(anchored(name)).exists()):
        content["tokenizer"] = anchored(name)


def load_study(source: str | Path) -> Study:
    """Read and validate a preset or a TOML file."""
    path = PRESET_FOLDER / f"{source}.toml" if source in preset_names() else Path(source).expanduser()
    try:
        content = read_settings(path, tomllib.loads)
    except OSError as error:
        raise InputError(
            f"{source} is neither a preset nor a readable study file ({error.strerror}). "
            f"{suggestion(str(source), preset_names())}"
        ) from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        lines = path.read_text(encoding="utf-8-sig").rstrip().split("\n")
        number = min([len(lines), *map(int, re.findall(r"at line (\d+)", str(error)))])
        raise InputError(f"{path} is not valid TOML: {error}. Mend this line: {lines[number - 1]!a}") from error
    check_format_version(path, content.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    _anchor_paths(content, path.absolute().parent)
    try:
        content.setdefault("name", path.stem)
        return Study(**content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
