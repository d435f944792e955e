"""From results to a frozen formula."""

from collections.abc import Sequence

import numpy as np

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.fit_summary import FitSummary
from dropout_decay.schedules.formula import Form
from dropout_decay.schedules.frozen import FrozenFormula, input_ranges, own_term_values
from dropout_decay.search.cell_runs import CellRuns
from dropout_decay.search.corrections import SurfaceFit
from dropout_decay.search.design import check_design, obstacle
from dropout_decay.search.evidence import FEWEST_SCHEDULES, Evidence
from dropout_decay.search.forms import BUILT_IN_FORMS, choose_form
from dropout_decay.search.uncertainty import Bootstrap
from dropout_decay.search.versions import versions

_LEAST_EXPLAINED = 0.3
_N_RESAMPLES = 400
_SEED = 0


def _check_runs(cells: Sequence[CellRuns]) -> None:
    if not cells:
        raise InputError(
            f"No cell has {FEWEST_SCHEDULES} or more different finished schedules on one seed. Run more trials."
        )
    check_design([cell.stages for cell in cells])
    if all(len(cell.stages) > 1 and not np.ptp(cell.rates, axis=1).any() for cell in cells):
        raise InputError(
            "Every run has a static rate, and their final losses cannot say which stage wants more dropout. "
            'Vary the rate between stages: search the "pressure" or "anchors" family.'
        )


def _identifiable(forms: Sequence[Form] | None, cells: Sequence[CellRuns]) -> tuple[list[Form], list[str]]:
    """The forms that these cells can identify, and notes on the rest."""
    stages = [cell.stages for cell in cells]
    obstacles = {form: obstacle(form, stages) for form in forms or BUILT_IN_FORMS}
    notes = [f"Skipped some forms: {reason}." for reason in dict.fromkeys(obstacles.values()) if reason]
    if all(obstacles.values()):
        raise InputError("\n".join(["These results cannot identify any of the forms. Choose other terms.", *notes]))
    return [form for form, reason in obstacles.items() if not reason], notes


def fit_formula(evidence: Evidence, forms: Sequence[Form] | None = None) -> tuple[FrozenFormula, list[str]]:
    """The best of `forms`, or of the built-in ones, and notes on what was left out."""
    cells = evidence.cells
    try:
        _check_runs(cells)
    except InputError as error:
        raise InputError("\n".join([str(error), *evidence.notes])) from None
    candidates, notes = _identifiable(forms, cells)
    is_flat = all(np.abs(cell.contrasts(cell.final_losses) / cell.weights).max() < 1e-9 for cell in cells)
    if is_flat or (fit := SurfaceFit(cells)).explained_variance < _LEAST_EXPLAINED:
        raise InputError(
            "Final loss hardly depends on the rates in these results, beyond its noise, so they cannot identify the "
            "coefficients. Run more trials, or use smaller caps or more steps per stage, so that the model overfits."
        )
    rng = np.random.default_rng(_SEED)
    resampled = fit.resample(_N_RESAMPLES, rng)
    regression, scores = choose_form(candidates, fit.surfaces, resampled)
    bootstrap = Bootstrap(regression, resampled, rng)
    frozen = FrozenFormula(
        formula=regression.formula(evidence.ramp),
        input_ranges=input_ranges([stage for cell in cells for stage in cell.stages]),
        explained_variance=fit.explained_variance,
        summary=FitSummary(
            forms=tuple(scores),
            coefficients=bootstrap.coefficients(),
            rates=bootstrap.rates(),
            next_cell=bootstrap.next_cell(),
        ),
        versions=versions(),
        cells=tuple(evidence.records),
        corpora=tuple(evidence.corpora),
        own_terms=own_term_values(regression.form, evidence.records),
    )
    return frozen, [*evidence.notes, *notes]
