"""From results to a frozen formula, after checking that they can tell its coefficients apart."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dropout_decay.base.errors import InputError
from dropout_decay.base.versions import versions
from dropout_decay.schedules.formula.frozen import FitSummary, FrozenFormula, input_ranges, own_term_values
from dropout_decay.schedules.formula.terms import Form, Formula, term_values
from dropout_decay.schedules.schedule import Stage, grows
from dropout_decay.search.fit.cell_runs import FEWEST_SCHEDULES, CellRuns
from dropout_decay.search.fit.corrections import SurfaceFit
from dropout_decay.search.fit.evidence import Evidence
from dropout_decay.search.fit.outliers import Surface, find_outliers
from dropout_decay.search.fit.recipe import FEWEST_CORPORA, fit_recipe, tells_difficulty
from dropout_decay.search.fit.regression import BUILT_IN_FORMS, choose_form
from dropout_decay.search.fit.surfaces import QuadraticModel
from dropout_decay.search.fit.uncertainty import Bootstrap

SMALLEST_SPREAD = 1.1


def check_design(cells: Sequence[Sequence[Stage]]) -> None:
    """Within a cell the two terms fall almost in step, so only differences between cells separate them."""

    def varies(values: Sequence[float]) -> bool:
        return max(values) >= SMALLEST_SPREAD * min(values)

    sizes, lengths = [cell[0].params for cell in cells], [cell[0].sampled_tokens for cell in cells]
    cures = [
        *([] if varies(sizes) else ["model size (model)"]),
        *([] if varies(lengths) else ["steps per stage (stage_steps)"]),
    ]
    if not cures and not varies([size / length for size, length in zip(sizes, lengths, strict=True)]):
        cures = ["model size and steps per stage separately, as here they rise in proportion"]
    if all(len(cell) == 1 for cell in cells) and not varies([cell[0].unique_tokens for cell in cells]):
        cures.append("the prefix (stream_token_caps)")
    if cures:
        raise InputError(
            f"These cells cannot identify the formula's coefficients. Vary {' and '.join(cures)} "
            f"between cells, by {SMALLEST_SPREAD - 1:.0%} or more."
        )


def obstacle(form: Form, cells: Sequence[Sequence[Stage]]) -> str | None:
    """Why these cells cannot identify this form, if they cannot."""
    if "difficulty" in form:
        if any(cell[0].difficulty is None for cell in cells):
            return "difficulty needs a value for every cell, in the results' difficulty column"
        if not tells_difficulty(cells):
            return f"difficulty needs cells on {FEWEST_CORPORA} or more corpora that differ in it"
    values = np.vstack([term_values(form, cell) for cell in cells])
    if np.linalg.matrix_rank(values, rtol=1e-4) < len(form):
        return "their terms move in step in these cells, so add cells or stages that differ"
    return None


_LEAST_EXPLAINED = 0.3
_N_RESAMPLES = 400
_SEED = 0
_TOO_FEW_RUNS = f"No cell has {FEWEST_SCHEDULES} or more different finished schedules on one seed. Run more trials."
_NO_SIGNAL = (
    "Final loss hardly depends on the rates in these results, beyond its noise, so they cannot identify the "
    "coefficients. Run more trials, or use smaller caps or more steps per stage, so that the model overfits."
)


def _check_runs(cells: Sequence[CellRuns]) -> None:
    if not cells:
        raise InputError(_TOO_FEW_RUNS)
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


def _first_surfaces(cells: Sequence[CellRuns]) -> list[Surface]:
    parameters, depths = (model := QuadraticModel(cells)).fit()
    pairs = zip(depths, model.quadratics(parameters), strict=True)
    return [partial(lambda depth, quadratic, runs: depth * quadratic(runs.rates), *pair) for pair in pairs]


def _fit_dropout(evidence: Evidence, forms: Sequence[Form] | None) -> tuple[Formula, float, FitSummary]:
    _check_runs(evidence.cells)
    evidence.discount(find_outliers(evidence.cells, _first_surfaces))
    _check_runs(cells := evidence.cells)
    candidates, notes = _identifiable(forms, cells)
    evidence.notes += notes
    if (fit := SurfaceFit(cells)).explained_variance < _LEAST_EXPLAINED:
        raise InputError(_NO_SIGNAL)
    rng = np.random.default_rng(_SEED)
    resampled = fit.resample(_N_RESAMPLES, rng)
    regression, scores = choose_form(candidates, fit.surfaces, resampled)
    bootstrap = Bootstrap(regression, resampled, rng)
    summary = FitSummary(
        forms=tuple(scores),
        coefficients=bootstrap.coefficients(),
        rates=bootstrap.rates(),
        next_cell=bootstrap.next_cell(),
    )
    return regression.formula(evidence.ramp), fit.explained_variance, summary


def fit_formula(evidence: Evidence, forms: Sequence[Form] | None = None) -> FrozenFormula:
    """The best of `forms`, or of the built-in ones. What was left out goes into the evidence's notes."""
    has_fixed = any(len(cell.stages) > 1 and not grows(cell.stages) for cell in evidence.cells)
    try:
        if not evidence.cells:
            raise InputError(_TOO_FEW_RUNS)
        if all(np.abs(cell.contrasts(cell.final_losses) / cell.weights).max() < 1e-9 for cell in evidence.cells):
            raise InputError(_NO_SIGNAL)
        if forms and "dropout" not in evidence.varied:
            raise InputError("--terms are those of dropout, which these runs do not vary. Leave them out.")
        fit = fit_recipe if has_fixed or evidence.asked != ["dropout"] else _fit_dropout
        formula, explained_variance, summary = fit(evidence, forms)
        if explained_variance < _LEAST_EXPLAINED:
            raise InputError(_NO_SIGNAL)
    except InputError as error:
        raise InputError("\n".join([str(error), *evidence.notes])) from None
    return FrozenFormula(
        formula=formula,
        input_ranges=input_ranges([stage for cell in evidence.cells for stage in cell.stages], formula.terms),
        explained_variance=explained_variance,
        summary=summary,
        versions=versions(),
        cells=tuple(evidence.records),
        corpora=tuple(evidence.corpora),
        looks=tuple(dict.fromkeys(evidence.looks)),
        notes=tuple(evidence.search_notes),
        own_terms=own_term_values(formula.terms, evidence.records),
    )
