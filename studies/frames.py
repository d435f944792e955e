"""An output folder as pandas frames, finished or not. It imports neither torch nor Optuna, and takes no lock."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.search.runs.results import result_rows, trace_rows
from dropout_decay.search.runs.rows import Comparison
from dropout_decay.studies.budget import StageBudget, stage_budgets
from dropout_decay.studies.displayable import notebook_html
from dropout_decay.studies.report.findings import Findings, read_findings
from dropout_decay.studies.report.sections import plan_sections
from dropout_decay.studies.report.verdict import reach_verdict

_RUN_COLUMNS = ["cell", "corpus", "model", "role", "schedule", "run", "seed"]
_STAGE_COLUMNS = ["stage", "params", "unique_tokens", "sampled_tokens", "dropout", "val_loss", "train_loss"]
_TRIAL_COLUMNS = ["study", "trial", "loss", "is_winner", "compute", "dropout"]


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    verdict: str
    notes: list[str]
    formula: Formula | None
    """The folder's frozen formula, or else the one that it held out."""
    comparisons: pd.DataFrame
    """A row for each claim's control."""
    pooled: pd.DataFrame
    """A row for each control of each candidate that was tested in several cells."""
    trials: pd.DataFrame
    """A row for each finished trial. `compute` is what its study had spent by then, in whole runs."""
    runs: pd.DataFrame
    """A row for each run and stage, as in `results.parquet`."""
    trace: pd.DataFrame
    stages: pd.DataFrame
    """A row for each cell and stage: its passes over the data and its tokens per parameter."""
    figures: dict[str, dict[str, Any]]
    """The report's, by the names of their exports, as `plotly.graph_objects.Figure` takes them."""
    output_dir: Path

    def _frames(self) -> dict[str, pd.DataFrame]:
        return {name: value for name, value in vars(self).items() if isinstance(value, pd.DataFrame)}

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {len(frame):,} rows" for name, frame in self._frames().items())
        return f"<Results of {self.output_dir}. {self.verdict} {sizes}>"

    def _repr_html_(self) -> str:
        facts = {"folder": self.output_dir, "formula": self.formula, "notes": self.notes}
        return notebook_html(self.verdict, {name: value for name, value in facts.items() if value}, self._frames())


def _frame(rows: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    """An empty frame still has its main columns, so that a query on it works."""
    return pd.DataFrame(rows, columns=None if rows else columns)


def _trial_rows(findings: Findings) -> list[dict[str, Any]]:
    return [
        {
            "study": search.name,
            "trial": trial.number,
            "loss": trial.loss,
            "is_winner": search.winner == trial.number,
            "compute": compute,
            **trial.by_cell[search.cells[0]].schedule.definition(),
        }
        for search in findings.searches
        for trial, compute in zip(search.trials, search.compute_spent(), strict=True)
    ]


def load_results(folder: str | Path) -> Results:
    path = Path(folder).expanduser()
    findings = read_findings(path)
    formulas = [findings.frozen.formula if findings.frozen else None, *(of.formula for of in findings.tested)]
    comparisons = [
        asdict(of) | {"candidate": claim.candidate.label} for claim in findings.claims for of in claim.comparisons
    ]
    pooled = [asdict(of) | {"candidate": tested.label} for tested in findings.tested for of in tested.pooled]
    stages = [{"cell": cell.name, **asdict(of)} for cell in findings.cells for of in stage_budgets(cell.stages)]
    return Results(
        verdict=reach_verdict(findings).headline,
        notes=[*findings.unfinished, *findings.notes],
        formula=next(filter(None, formulas), None),
        comparisons=_frame(comparisons, [field.name for field in fields(Comparison)]),
        pooled=_frame(pooled, [field.name for field in fields(Comparison)]),
        trials=_frame(_trial_rows(findings), _TRIAL_COLUMNS),
        runs=_frame(result_rows(findings.ledger), [*_RUN_COLUMNS, *_STAGE_COLUMNS]),
        trace=_frame(trace_rows(findings.ledger), [*_RUN_COLUMNS, "step", "val_loss", "train_loss"]),
        stages=_frame(stages, ["cell", *(field.name for field in fields(StageBudget))]),
        figures={figure.name: figure.plotly for section in plan_sections(findings) for figure in section.figures},
        output_dir=path,
    )
