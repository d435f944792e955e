"""Fitting a formula of several knobs, or of dropout on fixed corpora: its terms, its clamps and its intervals."""

from collections.abc import Sequence
from functools import partial
from math import isfinite, log10
from typing import Any

import numpy as np

from dropout_decay.schedules.formula.frozen import FitSummary, FormScore, RateIntervals
from dropout_decay.schedules.formula.terms import TERMS, Form, Formula, PowerLaw, check_form, term_values
from dropout_decay.schedules.knobs import formula_knobs
from dropout_decay.schedules.schedule import Stage, grows
from dropout_decay.search.fit.cell_runs import CellRuns, Floats
from dropout_decay.search.fit.evidence import Evidence
from dropout_decay.search.fit.outliers import Surface, find_outliers
from dropout_decay.search.fit.recipe_model import RecipeModel
from dropout_decay.search.fit.uncertainty import intervals

_TERMS = ("log-params", "log-tokens", "log-epochs", "log-growth", "log-batch", "growth-ahead", "fully-grown")
# With two corpora, any difference between them would pass for an effect of difficulty.
FEWEST_CORPORA = 3
_SMALLEST_DIFFICULTY_STEP = 0.05
# These would make a fixed corpus's rate vary by stage, so they must earn their place.
_FURTHER_TERMS = ("last_stage", "time_left")
_LEAST_SAVING, _LEAST_SHARE_SAVED = 0.0015, 0.25  # by each term, on cells left out: in nats, and of the regret
_LEAST_SPREAD = 0.04
_N_DRAWS = 400


def _settings(cells: Sequence[CellRuns], name: str) -> list[Floats]:
    return [cell.knobs.get(name, cell.rates) for cell in cells]


def _by_stage(evidence: Evidence) -> list[str]:
    return [name for name in evidence.varied if any(np.ptp(of, axis=1).any() for of in _settings(evidence.cells, name))]


def tells_difficulty(cells: Sequence[Sequence[Stage]]) -> bool:
    difficulties = sorted(cell[0].difficulty for cell in cells if cell[0].difficulty is not None)
    return bool(1 + np.sum(np.diff(difficulties) >= _SMALLEST_DIFFICULTY_STEP) >= FEWEST_CORPORA)


def _terms(evidence: Evidence) -> Form:
    stages = [cell.stages for cell in evidence.cells]
    is_mixed = len(set(map(grows, stages))) > 1
    return (*_TERMS, *["log-growing-epochs"] * is_mixed, *["excess-difficulty"] * tells_difficulty(stages))


def _form(evidence: Evidence, name: str, terms: Sequence[str]) -> Form:
    """Those of `terms` that differ in these runs."""
    values = np.vstack([term_values(terms, cell.stages) for cell in evidence.cells])
    kept = [term for term, of in zip(terms, values.T, strict=True) if np.ptp(of) > _LEAST_SPREAD]
    return check_form(
        [*(term for term in kept if name in _by_stage(evidence) or not TERMS[term].by_stage), "intercept"]
    )


def _model(evidence: Evidence, rate_terms: Sequence[str], cells: Sequence[CellRuns]) -> RecipeModel:
    terms = _terms(evidence)
    forms = {name: _form(evidence, name, rate_terms if name == "dropout" else terms) for name in evidence.varied}
    return RecipeModel(cells, forms, _by_stage(evidence))


def _first_surfaces(evidence: Evidence, cells: Sequence[CellRuns]) -> list[Surface]:
    model = _model(evidence, _terms(evidence), cells).fit(3)

    def surface(number: int, runs: CellRuns) -> Floats:
        return model.heights(model.parameters, model.scaled(runs), np.full(len(runs.seeds), number))

    return [partial(surface, number) for number in range(len(cells))]


def _formula(evidence: Evidence, fitted: dict[str, dict[str, float]]) -> Formula:
    dropout: dict[str, Any] = {}
    laws = {}
    for name, knob in formula_knobs().items():
        if name not in evidence.asked:
            continue
        constant = evidence.constants.get(name)
        # More of a regulariser or of a learning rate than any run had may wreck a run, where less only wastes it.
        highest = constant or max(float(of.max()) for of in _settings(evidence.cells, name))
        if name == "dropout":
            dropout = {"coefficients": {"intercept": constant} if constant else fitted[name], "ceiling": highest}
        else:
            ceiling = knob.high if isfinite(knob.high) else None if name == "batch_size" else highest
            coefficients = {"intercept": log10(constant)} if constant else fitted[name]
            laws[name] = PowerLaw(coefficients=coefficients, ceiling=ceiling)
    return Formula(**dropout, ramp=evidence.ramp, knobs=laws)


def _summary(evidence: Evidence, scores: Sequence[FormScore], chosen: RecipeModel) -> FitSummary:
    draws = [chosen.parameters, *chosen.draw(_N_DRAWS, np.random.default_rng(0))]
    versions = [chosen.coefficients(of) for of in draws]
    names = [(knob, term) for knob, form in chosen.forms.items() if knob in evidence.asked for term in form]
    table = np.array([[version[knob][term] for knob, term in names] for version in versions])
    labels = [term if knob == "dropout" else f"{knob}.{term}" for knob, term in names]
    formula, by_cell = _formula(evidence, versions[0]), []
    for cell in evidence.cells:
        found = {}
        for knob in dict.fromkeys(knob for knob, _ in names):
            sums = table[:, [of == knob for of, _ in names]] @ np.transpose(
                term_values(chosen.forms[knob], cell.stages)
            )
            law = formula.knobs.get(knob)
            values = np.minimum(10**sums, law.ceiling or np.inf) if law else sums.clip(0, formula.ceiling)
            values = values[:, -1:] if law and not law.by_stage else values
            found[knob] = intervals(values[0], values[1:])
        by_cell.append(RateIntervals(name=cell.name, rates=found.pop("dropout", ()), knobs=found))
    coefficients = dict(zip(labels, intervals(table[0], table[1:]), strict=True))
    return FitSummary(forms=tuple(scores), coefficients=coefficients, rates=tuple(by_cell))


def fit_recipe(evidence: Evidence, forms: Sequence[Form] | None) -> tuple[Formula, float, FitSummary]:
    """The formula, the share of variance explained, and the intervals. `forms` are candidates for dropout's terms."""
    evidence.discount(find_outliers(evidence.cells, partial(_first_surfaces, evidence)))
    usual = _terms(evidence)
    candidates = [_form(evidence, "dropout", terms) for terms in forms or (usual, (*usual, *_FURTHER_TERMS))]
    # A form cannot see what it lacks, so each is judged on the surfaces of one with all their terms.
    widest = check_form([term for form in candidates for term in form])
    models = {form: _model(evidence, form, evidence.cells).fit() for form in {widest, *candidates}}
    regrets = {form: models[widest].left_out_regret(models[form]) for form in candidates}
    worth = max(_LEAST_SAVING, _LEAST_SHARE_SAVED * min(regrets.values()))  # a large regret is also a noisy one
    best = min(regrets, key=lambda form: regrets[form] + worth * len(form))
    scores = [
        FormScore(terms=form, regret=regret, regret_leaving_out={"cells": regret}, is_chosen=form == best)
        for form, regret in regrets.items()
    ]
    chosen = models[best]
    formula = _formula(evidence, chosen.coefficients(chosen.parameters))
    if unseen := [term for term in ("log-params", "log-tokens") if term not in formula.terms and not forms]:
        evidence.notes.append(f"The cells do not differ in {' or '.join(unseen)}, so the formula cannot follow that.")
    if unasked := [name for name in evidence.varied if name not in evidence.asked]:
        evidence.notes.append(
            f"The formula is for runs that also have the best {' and '.join(unasked)}, which it leaves out."
        )
    return formula, chosen.explained_variance, _summary(evidence, scores, chosen)
