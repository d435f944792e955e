"""A table, and its forms: cells of text for the page, CSV, Markdown and LaTeX."""

import csv
import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dropout_decay.base import latex, markdown
from dropout_decay.search.runs.results import spreadsheet_cell

TEXT = ""


def _shown(value: object, form: str) -> str:
    if isinstance(value, tuple):
        return " ".join(_shown(item, form) for item in (value if len(set(value)) > 1 else value[:1]))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return "diverged" if isinstance(value, float) and math.isinf(value) else format(value, form)


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    columns: Mapping[str, str]
    """Each heading, and the format of its numbers or `TEXT`. A tuple holds a number for each stage."""
    rows: Sequence[Sequence[object]]

    @property
    def is_numeric(self) -> list[bool]:
        return [form != TEXT for form in self.columns.values()]

    @property
    def cells(self) -> list[list[str]]:
        return [[_shown(*pair) for pair in zip(row, self.columns.values(), strict=True)] for row in self.rows]

    def to_csv(self) -> str:
        """With every digit."""
        text = io.StringIO()
        rows = ([" ".join(map(str, of)) if isinstance(of, tuple) else of for of in row] for row in self.rows)
        csv.writer(text).writerows(map(spreadsheet_cell, row) for row in (self.columns, *rows))
        return text.getvalue()

    def to_markdown(self) -> str:
        headings, *rows = ([*map(markdown.escape, row)] for row in (self.columns, *self.cells))
        return f"{markdown.table(headings, rows, self.is_numeric)}\n{markdown.escape(self.caption)}\n"

    def to_latex(self) -> str:
        body = latex.table(list(self.columns), self.cells, self.is_numeric)
        return f"% Needs \\usepackage{{booktabs}}. {latex.escape(self.caption)}\n{body}"


TABLE_FORMATS: dict[str, Callable[[Table], str]] = {"csv": Table.to_csv, "md": Table.to_markdown, "tex": Table.to_latex}
