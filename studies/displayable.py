"""A command's result as strict JSON, or in a notebook. pandas is imported only when a frame is asked for."""

import dataclasses
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any, get_args

from pydantic import BaseModel, TypeAdapter
lazy import pandas as pd

from dropout_decay.base.errors import InputError, suggestion

_MOST_ROWS_SHOWN = 30
# Jupyter typesets whatever lies between dollar signs, except inside these classes.
_NO_MATHEMATICS = "tex2jax_ignore mathjax_ignore"


def _is_record(value: object) -> bool:
    """A record with a text of its own, such as a formula, is shown as that."""
    has_fields = dataclasses.is_dataclass(value) or isinstance(value, BaseModel)
    return has_fields and type(value).__str__ in (object.__str__, BaseModel.__str__)


def _leaves(record: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each field's dotted name, value and type, with the records inside it opened."""
    if isinstance(record, BaseModel):
        types: dict[str, Any] = {name: field.annotation for name, field in type(record).model_fields.items()}
    else:
        types = {field.name: field.type for field in dataclasses.fields(record)}
    for name, annotation in types.items():
        if _is_record(value := getattr(record, name)):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value, annotation


def _row(record: object) -> dict[str, Any]:
    return {name: value for name, value, _ in _leaves(record)}


def _as_frame(value: Any, annotation: Any) -> pd.DataFrame | None:
    if isinstance(value, Mapping) and value and all(map(_is_record, value.values())):
        return pd.DataFrame([{"name": name, **_row(record)} for name, record in value.items()])
    if isinstance(value, list | tuple) and value and all(map(_is_record, value)):
        return pd.DataFrame(map(_row, value))
    if isinstance(value, list) and not value:
        for item_type in filter(dataclasses.is_dataclass, get_args(annotation)):
            return pd.DataFrame(columns=[field.name for field in dataclasses.fields(item_type)])
    return None


def _brief(value: object) -> str:
    if isinstance(value, Mapping):
        return "; ".join(f"{key}: {_brief(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"{len(value)} rows" if any(map(_is_record, value)) else " ".join(map(_brief, value))
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def notebook_html(title: str, facts: Mapping[str, object], frames: Mapping[str, pd.DataFrame]) -> str:
    """The first frame is open, and the others are folded."""
    parts = [f"<p><b>{escape(title)}</b></p>"]
    parts += [f"<div><b>{escape(name)}</b>: {escape(_brief(value))}</div>" for name, value in facts.items()]
    for index, (name, frame) in enumerate((name, frame) for name, frame in frames.items() if len(frame)):
        shown = frame.head(_MOST_ROWS_SHOWN)
        rows = f"{len(frame):,} rows" if len(shown) == len(frame) else f"the first {len(shown)} of {len(frame):,} rows"
        parts.append(f"<details{'' if index else ' open'}><summary><code>{escape(name)}</code>: {rows}</summary>")
        parts.append(f"{shown.map(_brief).to_html(index=False, border=0)}</details>")
    return f'<div class="{_NO_MATHEMATICS}" style="overflow-x: auto">{"".join(parts)}</div>'


class Displayable:
    """For a dataclass. Its tables are its lists of records, and those of the records inside it."""

    def _frames(self) -> dict[str, pd.DataFrame]:
        found = {name: _as_frame(value, annotation) for name, value, annotation in _leaves(self)}
        return {name: frame for name, frame in found.items() if frame is not None}

    def frame(self, field: str | None = None) -> pd.DataFrame:
        """One table, by default the first. A report with no table is a single row."""
        frames = self._frames()
        if field is None:
            return next(iter(frames.values()), pd.DataFrame([_row(self)]))
        if field not in frames:
            raise InputError(f"{type(self).__name__} has no table {field!r}. {suggestion(field, frames)}")
        return frames[field]

    def _repr_html_(self) -> str:
        frames = self._frames()
        facts = {name: value for name, value in _row(self).items() if name not in frames and value not in (None, [])}
        return notebook_html(type(self).__name__, facts, frames)


FORMAT_VERSION = 1


def to_json(report: object) -> str:
    adapter: TypeAdapter[Any] = TypeAdapter(Any)
    content = {"format_version": FORMAT_VERSION, **adapter.dump_python(report), **getattr(report, "knobs", {})}
    return adapter.dump_json(content, indent=2).decode()
