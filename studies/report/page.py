"""`report.html`: one file, with plotly.js inside it."""

from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from plotly.offline import get_plotlyjs

from dropout_decay.studies.report.figure import EXPORT_WIDTH
from dropout_decay.studies.report.findings import Findings
from dropout_decay.studies.report.provenance import trace_provenance
from dropout_decay.studies.report.sections import Section
from dropout_decay.studies.report.table import TABLE_FORMATS
from dropout_decay.studies.report.verdict import reach_verdict


@cache
def _template() -> Template:
    loader = PackageLoader("dropout_decay.studies.report", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("page.html")


def render_page(findings: Findings, sections: Sequence[Section]) -> str:
    return _template().render(
        name=findings.ledger.path.resolve().parent.name,
        verdict=reach_verdict(findings),
        unfinished=findings.unfinished,
        notes=findings.notes,
        sections=sections,
        provenance=trace_provenance(findings),
        figures={figure.name: figure.plotly for section in sections for figure in section.figures},
        table_formats=TABLE_FORMATS,
        export_width=EXPORT_WIDTH,
        plotly=get_plotlyjs(),
    )
