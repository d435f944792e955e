"""A fit, for people to read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dropout_decay.cli.formatting import notes, table

if TYPE_CHECKING:
    from dropout_decay.schedules.fit_summary import FitSummary, Interval
    from dropout_decay.studies.freezing import FitReport

# The file holds every cell's rates; a long list would push the formula off the screen.
_MOST_CELLS_SHOWN = 8


def _span(interval: Interval) -> str:
    return f"{interval.low:.2f}-{interval.high:.2f}"


def _forms(summary: FitSummary) -> None:
    ways = list(summary.forms[0].regret_leaving_out)
    print("\nRegret: predicted final loss above a cell's best, by what was left out of the fit.")
    table(
        ["form", *ways, ""],
        (
            [
                " + ".join(form.terms[:-1] or form.terms),
                *(f"{form.regret_leaving_out[way]:.4f}" for way in ways),
                "chosen" if form.is_chosen else "",
            ]
            for form in summary.forms
        ),
    )


def _intervals(summary: FitSummary) -> None:
    table(
        ["term", "coefficient", "95% interval"],
        ([name, f"{of.estimate:.3f}", f"{of.low:.3f} to {of.high:.3f}"] for name, of in summary.coefficients.items()),
    )
    *cells, reference = summary.rates
    shown = cells[:_MOST_CELLS_SHOWN]
    table(
        ["cell", "95% intervals of its rates, by stage"],
        ([cell.name, " ".join(map(_span, cell.rates))] for cell in (*shown, reference)),
    )
    if len(cells) > len(shown):
        print(f"The file has those of the other {len(cells) - len(shown)} cells.\n")


def fit(report: FitReport) -> None:
    print(f"dropout = {report.fitted}")
    print(
        f"From {report.n_runs} runs in {report.n_cells} cells; {report.explained_variance:.0%} of variance explained."
    )
    if report.summary:
        _forms(report.summary)
        _intervals(report.summary)
        cell = report.summary.next_cell
        print(
            f"The cell that would teach most next: {cell.params:,} params, a first cap of {cell.first_cap:,}, and "
            f"{cell.steps_factor:g} times the steps of {cell.like} ({cell.tokens_per_stage:,} tokens a stage)."
        )
    notes(report.notes)
    print(f"Frozen formula: {report.formula}")
