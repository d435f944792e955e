"""What does a calibration cost? Its choice of runs replayed on a recorded table, beside a GP study in each cell.

    python tests/benchmarks/calibration.py cells.parquet --folds 3
    python tests/benchmarks/calibration.py step_law.parquet

Both may train only recorded runs: the GP has 24 trials of the run nearest to each proposal, and pays for none twice.
Each side's runs are fitted, without some cells, and judged on those. Where dropout varies, the judge is a smooth fit of
all a cell's runs. Otherwise it is the recorded run nearest to the formula. Cost is parameters times tokens.
"""

import argparse
import json
import tempfile
import warnings
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
from grids import smooth_fit
from scipy.optimize import minimize

from dropout_decay import Stage, fit
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.schedules.knobs import formula_knobs
from dropout_decay.search.samplers.belief import Prior
from dropout_decay.search.samplers.design import Design, DesignCell, Offer
from dropout_decay.search.settings import DEFAULT_TRIALS, SearchSettings

GP_TRIALS = 24


class RecordedCell:
    def __init__(self, rows):
        self.rows, last = rows.sort_values(["run", "stage"]), rows[rows.stage == rows.stage.max()].sort_values("run")
        sizes = self.rows[["params", "unique_tokens", "sampled_tokens", "stage"]].drop_duplicates().to_numpy().tolist()
        self.stages = [Stage(*of, len(sizes)) for of in sizes]
        self.runs, self.losses = last.run.to_numpy(), last.val_loss.fillna(np.inf).to_numpy()
        self.knobs = [] if "dropout" in rows else [name for name in formula_knobs() if name in rows]
        rates = None if self.knobs else self.rows.dropout.to_numpy().reshape(len(last), -1)
        self.points = np.log10(last[self.knobs].to_numpy()) if self.knobs else rates

    def nearest(self, point):
        return int(((self.points - point) ** 2).sum(1).argmin())

    @cached_property
    def _surface(self):
        predict = smooth_fit(self.points, self.losses)[0]
        bounds = np.quantile(self.points, [0, 1], axis=0).T
        return predict, minimize(lambda at: predict(at[None])[0], self.points[self.losses.argmin()], bounds=bounds).fun

    def regret(self, formula):
        if self.knobs:
            values = formula.knob_values(self.stages)
            return self.losses[self.nearest(np.log10([values[name] for name in self.knobs]).ravel())] - min(self.losses)
        predict, least = self._surface
        return predict(np.array([formula.rates(self.stages)]))[0] - least


@cache
def gp_runs(cell, seed):
    ranges = zip(cell.points.min(0), cell.points.max(0), strict=True)
    space = {str(axis): optuna.distributions.FloatDistribution(*ends) for axis, ends in enumerate(ranges)}
    study, asked = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed)), set()
    if not cell.knobs:
        study.enqueue_trial(dict(zip(space, cell.points[cell.nearest(PUBLISHED.rates(cell.stages))], strict=True)))
    for _ in range(GP_TRIALS):
        trial = study.ask(space)
        asked.add(run := cell.nearest(list(trial.params.values())))
        study.tell(trial, min(cell.losses[run], 20))
    return sorted(asked)


def planned_runs(cells, seed):
    """A seed hides a tenth of each cell's runs, since the choice among them is not random."""
    settings, rng, asked, offered = SearchSettings(), np.random.default_rng(seed), {}, {}
    middle = np.mean([(of.points.min(0) + of.points.max(0)) / 2 for of in cells], 0)

    def designed(cell):
        prior = Prior(PUBLISHED.rates(cell.stages))
        start, coordinates, curvature = prior.start, prior.coordinates, prior.curvature
        if cell.knobs:
            start, coordinates = middle, [(name, None) for name in cell.knobs]
            curvature = np.diag([formula_knobs()[name].curvature for name in cell.knobs])
        asked[cell], visible = [], np.flatnonzero(rng.random(len(cell.runs)) < 0.9)

        def offer(_):
            offered[cell] = [run for run in dict.fromkeys([cell.nearest(start), *visible]) if run not in asked[cell]]
            return Offer(cell.points[offered[cell]], np.ones(len(offered[cell])))

        return DesignCell(cell.stages, coordinates, start, curvature, offer)

    recorded = {designed(cell): cell for cell in cells}
    design = Design(list(recorded), settings.batch, settings.least_saving, DEFAULT_TRIALS)
    while chosen := design.next_round():
        for of, rows in chosen.items():
            runs = [offered[recorded[of]][row] for row in rows]
            asked[recorded[of]] += runs
            of.points.extend(recorded[of].points[runs])
            of.losses.extend(recorded[of].losses[runs])
    return asked


def judged(runs, left_out):
    """The regrets in the cells left out, and the cost."""
    with tempfile.TemporaryDirectory() as folder:
        rows = pd.concat(cell.rows[cell.rows.run.isin(cell.runs[of])] for cell, of in runs.items())
        rows.to_parquet(table := Path(folder, "runs.parquet"))
        formula = fit(table, Path(folder, "formula.json"), knobs=left_out[0].knobs or None).fitted
    cost = sum(len(of) * float(cell.stages[-1].params) * cell.stages[-1].sampled_tokens for cell, of in runs.items())
    return [cell.regret(formula) for cell in left_out], cost


def replay(choose, cells, n_folds, seeds):
    by_seed, total = [], 0.0
    for seed in seeds:
        folds = [
            [cells[at] for at in of]
            for of in np.array_split(np.random.default_rng(seed).permutation(len(cells)), n_folds)
        ]
        regrets, costs = zip(
            *(judged(choose([of for of in cells if of not in fold], seed), fold) for fold in folds), strict=True
        )
        by_seed.append(round(float(np.concatenate(regrets).mean()), 5))
        total += sum(costs)
    return {"regret": round(float(np.mean(by_seed)), 5), "by_seed": by_seed, "cost": total}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--folds", type=int, help="by default, each cell is left out alone")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    cells = [RecordedCell(rows) for _, rows in pd.read_parquet(arguments.table).groupby("cell")]
    sides = {"planned": planned_runs, "gp": lambda kept, seed: {cell: gp_runs(cell, seed) for cell in kept}}
    found = {name: replay(of, cells, arguments.folds or len(cells), arguments.seeds) for name, of in sides.items()}
    print(json.dumps(found | {"cost_ratio": round(found["planned"]["cost"] / found["gp"]["cost"], 3)}))


if __name__ == "__main__":
    main()
