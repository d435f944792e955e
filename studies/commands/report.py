"""`report`: an output folder's page and its exports. It imports neither torch nor Optuna, and takes no lock."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.base.files import write_text
from dropout_decay.studies.displayable import Displayable
from dropout_decay.studies.report.figure import IMAGE_FORMATS, write_images
from dropout_decay.studies.report.findings import read_findings
from dropout_decay.studies.report.page import write_page
from dropout_decay.studies.report.sections import plan_sections
from dropout_decay.studies.report.table import TABLE_FORMATS

EXPORTS_FOLDER = "exports"
EXPORT_FORMATS = (*IMAGE_FORMATS, *TABLE_FORMATS)


@dataclass(frozen=True)
class ReportFiles(Displayable):
    report: Path
    figures: list[Path]
    tables: list[Path]


def write_report(folder: Path, export: Sequence[str] = ()) -> ReportFiles:
    """`export` names the formats in which each figure and table also gets a file of its own."""
    formats = dict.fromkeys([export] if isinstance(export, str) else export)
    for suffix in formats:
        if suffix not in EXPORT_FORMATS:
            raise InputError(f"Cannot export as {suffix!r}. {suggestion(suffix, EXPORT_FORMATS)}")
    findings, exports = read_findings(folder), folder / EXPORTS_FOLDER
    sections = plan_sections(findings)
    figures = {
        exports / f"{figure.name}.{suffix}": figure
        for section in sections
        for figure in section.figures
        for suffix in formats
        if suffix in IMAGE_FORMATS
    }
    try:
        page = write_page(findings, sections)
        tables = [
            write_text(exports / f"{table.name}.{suffix}", TABLE_FORMATS[suffix](table))
            for section in sections
            for table in section.tables
            for suffix in formats
            if suffix in TABLE_FORMATS
        ]
        if figures:
            write_images(figures)
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder} ({error.strerror}). Make room there, or copy it elsewhere."
        ) from error
    return ReportFiles(page, list(figures), tables)
