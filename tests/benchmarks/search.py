"""What does it cost to find a cell's best schedule? Samplers replayed on a full recorded grid.

    python tests/benchmarks/search.py TABLE... [--formula FILE | --cells CELLS]
    python tests/benchmarks/search.py TABLE --cells CELLS --synthetic

Cost is stages trained over stages per run, until a run within 0.005 of the table's best. A sampler sees only
the runs that it asks for, and a batch is paid for whole. The last line is JSON; null means not found.
"""

import argparse
import json
import math
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from grids import Grid, synthetic_grids
from optuna.distributions import FloatDistribution, IntDistribution

import dropout_decay
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.search.fit.tables import read_results
from dropout_decay.search.samplers.guided import GuidedSampler
from dropout_decay.search.settings import SearchSettings

TOLERANCE = 0.005
TARGET = 6
MOST_TRIALS = 128
BATCHES = (1, 8)


def cost(grid, ask, study, *, batch=1, is_cached=True):
    """`ask` gives a trial and its path through the grid. Even without the cache, a repeated run is free."""
    trained, n_stages = set(), len(grid.stages)
    for _ in range(MOST_TRIALS // batch):
        for trial, path in [ask() for _ in range(batch)]:
            trained |= {(path[:end] if is_cached else path, end) for end in range(1, n_stages + 1)}
            study.tell(trial, grid.losses[path])
        if study.best_value <= grid.losses.min() + TOLERANCE:
            return len(trained) / n_stages
    return math.inf


def guided_cost(grid, start, seed, batch=1, **options):
    levels = np.unique(np.concatenate(grid.levels)).tolist()
    family = SearchSettings(options={"rate": (levels[0], levels[-1]), **options}).chosen
    space = {name: FloatDistribution(*bounds) for name, bounds in family.ranges(grid.stages).items()}
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    study.enqueue_trial(family.nearest(grid.rates(grid.path(start)), grid.stages))
    seeds = np.random.default_rng(seed)

    def ask():
        study.sampler = GuidedSampler(family, grid.stages, start, seed=int(seeds.integers(2**32)), levels=levels)
        trial = study.ask(space)
        return trial, grid.path(family.rates(trial.params, grid.stages))

    return cost(grid, ask, study, batch=batch)


def stock_cost(make_sampler, grid, start, seed):
    """With a start, the sampler also has the stage cache."""
    space = {f"level_{stage}": IntDistribution(0, len(levels) - 1) for stage, levels in enumerate(grid.levels, 1)}
    study = optuna.create_study(sampler=make_sampler(seed=seed))
    if start is not None:
        study.enqueue_trial(dict(zip(space, grid.path(start), strict=True)))

    def ask():
        trial = study.ask(space)
        return trial, tuple(trial.params[name] for name in space)

    return cost(grid, ask, study, is_cached=start is not None)


def fitted_formula(cells):
    with tempfile.TemporaryDirectory() as folder:
        cells.to_parquet(source := Path(folder, "cells.parquet"))
        dropout_decay.fit(source, out := Path(folder, "formula.json"))
        return dropout_decay.load_formula(out).formula


def summarise(label, costs):
    low, high = np.quantile(costs, [0.1, 0.9], method="nearest")
    median, within = float(np.median(costs)), np.mean(np.less_equal(costs, TARGET))
    print(
        f"{label:<24} median {median:5.1f}   10% to 90%: {low:4.1f} to {high:5.1f}   {TARGET} or less: {within:4.0%}"
        f"   not found: {np.isinf(costs).sum()} of {len(costs)}",
        flush=True,
    )
    return round(median, 3) if math.isfinite(median) else None


def replays(formula, has_stock):
    """Each contender as a function of a grid and a seed."""

    def starting(replay, origin, **options):
        return lambda grid, seed: replay(grid, origin and origin.rates(grid.stages), seed, **options)

    found = {"default": starting(guided_cost, PUBLISHED, batch=SearchSettings().batch)}
    found |= {f"guided_batch_{batch}": starting(guided_cost, PUBLISHED, batch=batch) for batch in BATCHES}
    found["guided_monotone"] = starting(guided_cost, PUBLISHED, monotone=True)
    if formula:
        found["guided_fitted_start"] = starting(guided_cost, formula)
    for name, sampler in {"tpe": optuna.samplers.TPESampler, "gp": optuna.samplers.GPSampler}.items():
        if has_stock:
            found[f"{name}_cold"] = starting(partial(stock_cost, sampler), None)
            found[f"{name}_cache_and_start"] = starting(partial(stock_cost, sampler), PUBLISHED)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=20)
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--formula", help="also start from this formula")
    start.add_argument("--cells", type=Path, help="also start from a formula fitted on these cells, less the grid's")
    parser.add_argument("--synthetic", action="store_true", help="replay on smooth fits of those cells instead")
    parser.add_argument("--noise", type=float, default=1.0, help="scales the synthetic grids' noise")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the samplers, besides the default")
    parser.add_argument("--no-stock", action="store_true", help="skip TPE and GP, which take most of the time")
    arguments = parser.parse_args()
    if arguments.synthetic and not arguments.cells:
        parser.error("--synthetic needs --cells.")
    if arguments.seeds < 1:
        parser.error("--seeds must be 1 or more.")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)

    try:
        grids = [Grid.of(read_results(table)) for table in arguments.tables]
        formula = dropout_decay.load_formula(arguments.formula).formula if arguments.formula else None
        if arguments.cells:
            cells = read_results(arguments.cells)
            others = cells[cells["cell"] != grids[0].cell]
            if arguments.synthetic:
                grids = list(synthetic_grids(others, arguments.noise))
            else:
                formula = fitted_formula(others)
    except dropout_decay.InputError as error:
        parser.error(str(error))

    medians = {
        name: summarise(name, [replay(grid, seed) for grid in grids for seed in range(arguments.seeds)])
        for name, replay in replays(formula, not arguments.no_stock).items()
        if name == "default" or name in (arguments.only or [name])
    }
    facts = {"target": TARGET, "seeds": arguments.seeds, "grids": len(grids)}
    print(json.dumps({"median_runs": medians["default"], **facts, "medians": medians}))


if __name__ == "__main__":
    main()
