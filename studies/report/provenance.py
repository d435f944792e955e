"""What it takes to make a folder's results again."""

from dataclasses import dataclass

from dropout_decay.studies.report.findings import Findings

_STUDY_FILE_SUFFIX = ".resolved.toml"
_UNCHECKED = "An earlier release split it in its stored order, so validation may share passages with training."


@dataclass(frozen=True)
class Provenance:
    commands: dict[str, dict[str, str]]
    """Each with the versions that it ran under, where those are known."""
    are_recorded: bool
    """If not, the commands are those that the study files imply."""
    engine: dict[str, object]
    study_files: dict[str, str]
    corpora: list[str]
    """How each corpus was split."""


def trace_provenance(findings: Findings) -> Provenance:
    ledger, frozen = findings.ledger, findings.frozen
    paths = sorted(ledger.path.parent.glob(f"*{_STUDY_FILE_SUFFIX}"))
    files = {path.name: path.read_text(encoding="utf-8", errors="replace") for path in paths if path.is_file()}
    starts = {"study": "calibrate" if frozen else "search", "run": "run", "holdout": "holdout FORMULA --study"}
    implied = {
        f"dropout-decay {start} {stem}{_STUDY_FILE_SUFFIX}": frozen.versions if frozen and stem == "study" else {}
        for stem, start in starts.items()
        if stem + _STUDY_FILE_SUFFIX in files
    }
    corpora = {
        (
            cell["corpus"],
            cell["corpus_identity"],
        ): f"{cell['corpus']}: {' '.join(cell.get('corpus_notes', [_UNCHECKED]))}"
        for cell in ledger.facts("cell").values()
        if "protocol" in cell
    }
    recorded = ledger.facts("command")
    return Provenance(
        recorded or implied, bool(recorded), ledger.facts("job").get("engine", {}), files, [*corpora.values()]
    )
