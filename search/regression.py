"""The formula whose rates have the least final loss on the cells' surfaces."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from dropout_decay.schedules.formula import PUBLISHED, Formula, term_values
from dropout_decay.search.cell_runs import Floats
from dropout_decay.search.surfaces import Surface

# Early stages barely move the final loss, so loss alone would trade their rates away for a slightly better
# last stage, and extrapolate badly. Distance from each surface's minimum therefore costs too, at this multiple
# of the surfaces' mean curvature.
RESTRAINT = 1.0
_FLOOR_BOUNDS = (0.0, 0.1)
_LOWEST_CEILING = 0.5


def regress(surfaces: Sequence[Surface], terms: Sequence[str] = tuple(PUBLISHED.coefficients)) -> Formula:
    values = np.vstack([term_values(terms, surface.cell.stages) for surface in surfaces])
    ends = np.cumsum([len(surface.cell.stages) for surface in surfaces])[:-1]
    minima = np.concatenate([surface.best_rates for surface in surfaces])
    curvature = np.mean([np.abs(np.diag(surface.quadratic)).mean() for surface in surfaces]) + 1e-12

    def cost(parameters: Floats) -> tuple[float, Floats]:
        unclamped, (floor, ceiling) = values @ parameters[:-2], parameters[-2:]
        rates = np.clip(unclamped, floor, ceiling)
        by_cell = list(zip(surfaces, np.split(rates, ends), strict=True))
        total = sum(surface(of_cell) for surface, of_cell in by_cell) / curvature
        slopes = np.concatenate([surface.slope(of_cell) for surface, of_cell in by_cell]) / curvature
        total += RESTRAINT * np.sum((rates - minima) ** 2)
        slopes += 2 * RESTRAINT * (rates - minima)
        below, above = unclamped < floor, unclamped > ceiling
        return float(total), np.array([*(slopes * ~(below | above)) @ values, slopes @ below, slopes @ above])

    # The clamps leave flat regions, so it starts both from the published formula and from the minima.
    starts = [[PUBLISHED.coefficients.get(name, 0.0) for name in terms], np.linalg.lstsq(values, minima)[0]]
    highest_tried = max(surface.cell.rates.max() for surface in surfaces)
    ceiling_bounds = (_LOWEST_CEILING, max(highest_tried, PUBLISHED.ceiling))
    bounds = [*[(-np.inf, np.inf)] * len(terms), _FLOOR_BOUNDS, ceiling_bounds]
    fits = [
        optimize.minimize(cost, [*start, PUBLISHED.floor, PUBLISHED.ceiling], jac=True, bounds=bounds, tol=1e-12)
        for start in starts
    ]
    *coefficients, floor, ceiling = min(fits, key=lambda fit: fit.fun).x.tolist()
    return Formula(coefficients=dict(zip(terms, coefficients, strict=True)), floor=floor, ceiling=ceiling)
