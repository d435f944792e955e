"""Laying a command's flags, or a function's keyword arguments, over a study."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.data.corpus import NAMED_CORPORA
from dropout_decay.data.readers.iterables import is_documents
from dropout_decay.model.protocol import LENGTHS, Protocol
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.study import HoldoutSettings, Study, load_study, with_documents_saved

Command = Literal["run", "search", "calibrate", "holdout"]
StudySource = Study | str | Path

_COMMON: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in ("corpus", "use_cached_data", "encoding", "text_column", "keep_order", "tokenizer")},
    **{name: ("protocol", name) for name in Protocol.model_fields if name != "model"},
}
_SEARCH = _COMMON | {name: ("search", name) for name in ("trials", "minutes", "batch", "seed", "sampler", "start")}
# Where each setting goes in the study.
_PLACES: dict[Command, dict[str, tuple[str, ...]]] = {
    "run": _COMMON
    | {name: ("run", name) for name in ("models", "seeds", "dropout_rates", "anchor_decays", "schedules", "formulas")},
    "holdout": _COMMON
    | {name: ("holdout", "protocol", name) for name in Protocol.model_fields if name != "model"}
    | {name: ("holdout", name) for name in HoldoutSettings.model_fields if name not in ("corpora", "protocol")}
    | {"corpus": ("holdout", "corpora")},
    "search": _SEARCH,
    "calibrate": _SEARCH | {"holdout_corpus": ("holdout", "corpora")},
}


class Resolved(NamedTuple):
    study: Study
    placement: Placement


def resolve(command: Command, study: StudySource | None, **settings: Any) -> Resolved:
    """The study with each setting that is not None put in its place."""
    base = study if isinstance(study, Study) else Study(name=command) if study is None else load_study(study)
    given = {name: value for name, value in settings.items() if value is not None}
    placement = Placement(**{name: given.pop(name) for name in Placement.model_fields if name in given})
    content = base.model_dump(mode="json")
    has_corpus = is_documents(given.get("corpus")) or bool(given.get("corpus"))
    if has_corpus and given.get("use_cached_data"):
        raise InputError("Give --corpus or --use-cached-data, not both.")
    if has_corpus or given.get("use_cached_data"):
        # The flag replaces every corpus that the command would have read.
        content |= {"corpus": [], "use_cached_data": False}
        if command == "holdout":
            content["holdout"]["corpora"] = []
        content["cells"] = _without_corpora(content["cells"])
    if "tokenizer" in given:
        # The flag replaces every vocabulary that the study states.
        for table in (content["protocol"], content["holdout"]["protocol"], *content["cells"]):
            table.pop("vocab_size", None)
        if command == "holdout" and "vocab_size" in given:
            content["protocol"]["vocab_size"] = given["vocab_size"]
    for name, other in (LENGTHS, LENGTHS[::-1]):
        if name in given:
            tables = [content["holdout"]["protocol"], *([] if command == "holdout" else [content["protocol"]])]
            for table in tables:
                table.pop(other, None)
    if "minutes" in given and "trials" not in given:
        content["search"]["trials"] = None
    for name, value in given.items():
        if name not in _PLACES[command]:
            raise InputError(
                f"Unknown setting {name!r}. {suggestion(name, [*_PLACES[command], *Placement.model_fields])}"
            )
        if command == "calibrate":
            content["holdout"]["protocol"].pop(name, None)
        *path, key = _PLACES[command][name]
        table = content
        for inner in path:
            table = table[inner]
        table[key] = value
    resolved = Study(**with_documents_saved(content, placement.cache_dir))
    for name in [*given, *placement.model_fields_set]:
        if reason := _why_it_would_not_apply(name, command, resolved, placement):
            raise InputError(f"--{name.replace('_', '-')} cannot apply: {reason}")
    return Resolved(resolved, placement)


def _why_it_would_not_apply(name: str, command: Command, study: Study, placement: Placement) -> str | None:
    search, cure = study.search, "Save the study with --print-toml, and change it there."
    if command in ("search", "calibrate") and name in Protocol.model_fields:
        same = set(LENGTHS) if name in LENGTHS else {name}
        if numbers := [str(number) for number, cell in enumerate(study.cells, 1) if same & cell.keys()]:
            return f"a cell of this study sets its own {name} (#{', #'.join(numbers)}). {cure}"
        if name in search.knobs:
            return f"[search.knobs] sets {name} for every trial. {cure}"
    run = study.run
    is_only_named = run.schedules and not (run.dropout_rates or run.anchor_decays or run.formulas)
    if command == "run" and is_only_named and all(name in knobs for knobs in run.schedules.values()):
        return f"every schedule sets its own {name}. Change it in [run.schedules]."
    if name == "start" and search.sampler == "grid":
        return "a grid has no start. Leave it out, or choose another sampler."
    if name == "max_seeds" and study.holdout.seeds != "auto":
        return "it is the budget of --seeds auto. Add that, or leave it out."
    if name == "heartbeat_seconds" and not placement.has_workers:
        return "this job has no workers. Add --workers N, or leave it out."
    if name in ("encoding", "text_column", "keep_order") and getattr(study, name) != Study.model_fields[name].default:
        held_out = study.holdout.corpora if command in ("calibrate", "holdout") else ()
        cells = [cell["corpus"] for cell in study.cells if "corpus" in cell]
        sources = [*study.corpus, *cells, *held_out]
        if study.use_cached_data and not sources:
            return "--use-cached-data reads tokens that are already made. Leave it out, or give --corpus."
        if name != "keep_order" and sources and all(source in NAMED_CORPORA for source in sources):
            return "a named corpus is read in its own way. Leave it out."
    return None


def _without_corpora(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    stripped = [{key: value for key, value in cell.items() if key != "corpus"} for cell in cells]
    return [cell for index, cell in enumerate(stripped) if cell not in stripped[:index]]
