"""`report.html`: one file, with plotly.js inside it, and what it takes to make its results again."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from plotly.offline import get_plotlyjs

from dropout_decay.base.files import write_text
from dropout_decay.search.runs.rows import CellRow, CommandRow
from dropout_decay.studies.report.figure import EXPORT_WIDTH
from dropout_decay.studies.report.findings import Findings
from dropout_decay.studies.report.sections import Section
from dropout_decay.studies.report.table import TABLE_FORMATS
from dropout_decay.studies.report.verdict import reach_verdict

_UNCHECKED = ["An earlier release split it in its stored order, so validation may share passages with training."]


@cache
def _template() -> Template:
    loader = PackageLoader("dropout_decay.studies.report", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("page.html")


def write_page(findings: Findings, sections: Sequence[Section]) -> Path:
    ledger = findings.ledger
    page = _template().render(
        name=ledger.path.resolve().parent.name,
        verdict=reach_verdict(findings),
        unfinished=findings.unfinished,
        notes=findings.notes,
        sections=sections,
        commands=ledger.all(CommandRow),  # in the order of their first runs
        corpora={
            (of.corpus, of.corpus_identity): of.corpus_notes or _UNCHECKED for of in ledger.all(CellRow) if of.protocol
        },
        engine=ledger.folder.engine,
        figures={figure.name: figure.plotly for section in sections for figure in section.figures},
        table_formats=TABLE_FORMATS,
        export_width=EXPORT_WIDTH,
        plotly=get_plotlyjs(),
    )
    return write_text(ledger.path.with_name("report.html"), page)
