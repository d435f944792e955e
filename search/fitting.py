"""From results to a frozen formula."""

from collections.abc import Sequence

import numpy as np

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.frozen import FrozenFormula, input_ranges
from dropout_decay.search.cell_runs import CellRuns
from dropout_decay.search.design import check_design
from dropout_decay.search.evidence import FEWEST_SCHEDULES, Evidence
from dropout_decay.search.regression import regress
from dropout_decay.search.surfaces import fit_surfaces
from dropout_decay.search.versions import versions

_LEAST_EXPLAINED = 0.3


def _check_runs(cells: Sequence[CellRuns]) -> None:
    check_design([cell.stages for cell in cells])
    if all(len(cell.stages) > 1 and not np.ptp(cell.rates, axis=1).any() for cell in cells):
        raise InputError(
            "Every run has a static rate, and their final losses cannot say which stage wants more dropout. "
            'Vary the rate between stages: search the "pressure" or "anchors" family.'
        )


def fit_formula(evidence: Evidence) -> FrozenFormula:
    cells = evidence.cells
    if not cells:
        raise InputError(
            f"No cell has {FEWEST_SCHEDULES} or more different finished schedules on one seed. Run more trials."
        )
    try:
        _check_runs(cells)
    except InputError as error:
        raise InputError("\n".join([str(error), *evidence.notes])) from None
    is_flat = all(np.abs(cell.contrasts(cell.final_losses) / cell.weights).max() < 1e-9 for cell in cells)
    if is_flat or (surfaces := fit_surfaces(cells)).explained_variance < _LEAST_EXPLAINED:
        raise InputError(
            "Final loss hardly depends on the rates in these results, so they cannot identify the coefficients. "
            "Vary the rates more widely, or use smaller caps or more steps per stage, so that the model overfits."
        )
    return FrozenFormula(
        formula=regress(surfaces.each),
        input_ranges=input_ranges([stage for cell in cells for stage in cell.stages]),
        explained_variance=surfaces.explained_variance,
        versions=versions(),
        cells=evidence.records,
        corpora=evidence.corpora,
    )
