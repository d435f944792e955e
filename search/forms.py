"""Choosing a formula's form by how it does on cells that it was not fitted on."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from dropout_decay.schedules.fit_summary import FormScore
from dropout_decay.schedules.formula import Form, check_form
from dropout_decay.search.cell_runs import CellRuns, Floats
from dropout_decay.search.regression import Regression, clamped_rates
from dropout_decay.search.surfaces import Surfaces

BUILT_IN_FORMS = tuple(
    check_form(["capacity", "repetition", *further])
    for further in (
        [],
        ["last_stage"],
        ["time_left"],
        ["saturating_repeats"],
        ["difficulty"],
        ["last_stage", "time_left"],
        ["last_stage", "saturating_repeats"],
        ["last_stage", "difficulty"],
    )
)
# To be clearly better, a form must save this many nats for each further term, and this many standard errors.
_LEAST_SAVING = 0.0005
_STANDARD_ERRORS = 1.0
# With one size left, nothing could tell how the rates follow it.
_FEWEST_GROUPS = {"cells": 2, "sizes": 3, "corpora": 2}


@dataclass(frozen=True)
class _Candidate:
    regression: Regression
    regrets: dict[str, float]
    losses: Floats
    """[versions, cells]: on the resampled surfaces, when the cell was left out."""

    @property
    def n_terms(self) -> int:
        return len(self.regression.form)

    @property
    def regret(self) -> float:
        return float(np.mean(list(self.regrets.values())))

    @property
    def fitted_loss(self) -> float:
        regression = self.regression
        return float(regression.surfaces(clamped_rates(regression.values, regression.parameters)).mean())

    def clearly_beats(self, simpler: "_Candidate") -> bool:
        savings = simpler.losses - self.losses
        # The runs' noise reaches all cells together through the shared bowl, so it does not average out.
        variance = savings.mean(1).var() + savings.mean(0).var(ddof=1) / savings.shape[1]
        least = _LEAST_SAVING * (self.n_terms - simpler.n_terms)
        # Among a few cells, a needless term can win the left-out ones by luck; it then saves nothing on the rest.
        fits_better = simpler.fitted_loss - self.fitted_loss > least
        return bool(fits_better and simpler.regret - self.regret > max(least, _STANDARD_ERRORS * variance**0.5))


def _groupings(cells: Sequence[CellRuns]) -> dict[str, list[int]]:
    """For each way of leaving cells out that these cells allow, the number of each cell's group."""
    labels: dict[str, Sequence[Hashable]] = {
        "cells": range(len(cells)),
        "sizes": [cell.stages[0].params for cell in cells],
        "corpora": [cell.corpus for cell in cells],
    }
    groups = {way: list(dict.fromkeys(of_cells)) for way, of_cells in labels.items()}
    return {
        way: [groups[way].index(label) for label in labels[way]]
        for way in labels
        if len(groups[way]) >= _FEWEST_GROUPS[way]
    }


def _try_form(form: Form, surfaces: Surfaces, resampled: Surfaces) -> _Candidate:
    regression, least = Regression(form, surfaces), surfaces(surfaces.best_rates)
    regrets, losses = {}, []
    for way, groups in _groupings(surfaces.cells).items():
        is_kept = np.arange(max(groups) + 1)[:, None] != groups
        parameters = regression.solve(surfaces, is_kept.astype(float), regression.parameters)
        rates = clamped_rates(regression.values, parameters)[groups, range(len(groups))]
        regrets[way] = float((surfaces(rates) - least).clip(0).mean())
        losses.append(resampled(rates))
    return _Candidate(regression, regrets, np.mean(losses, axis=0))


def choose_form(forms: Sequence[Form], surfaces: Surfaces, resampled: Surfaces) -> tuple[Regression, list[FormScore]]:
    """The simplest form that no longer one clearly beats, and how each form did."""
    candidates = [_try_form(form, surfaces, resampled) for form in forms]
    chosen = next(
        candidate
        for candidate in sorted(candidates, key=lambda candidate: (candidate.n_terms, candidate.regret))
        if not any(other.n_terms > candidate.n_terms and other.clearly_beats(candidate) for other in candidates)
    )
    scores = [
        FormScore(terms=of.regression.form, regret=of.regret, regret_leaving_out=of.regrets, is_chosen=of is chosen)
        for of in candidates
    ]
    return chosen.regression, scores
