"""Check the fit: how often its intervals cover planted truths, or its gain on a table's left-out corpora.

    python tests/benchmarks/fit.py [--repeats 100]
    python tests/benchmarks/fit.py TABLE
    python tests/benchmarks/fit.py TABLE --spoil 6.93 --repeats 50

The last line is JSON.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[2]))

from dropout_decay import InputError
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.search.fit.corrections import SurfaceFit
from dropout_decay.search.fit.evidence import gather
from dropout_decay.search.fit.fitting import fit_formula
from tests.support import PLANTED_CELLS, planted_coverage

DESIGNS = {
    "8 cells of 24 runs": (PLANTED_CELLS, 24),
    "4 cells of 12 runs": ([PLANTED_CELLS[i] for i in (0, 3, 5, 6)], 12),
}


def coverage(repeats):
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for design, (protocols, n_runs) in DESIGNS.items():
            for scatter in (0.0, 0.02):
                shares = planted_coverage(Path(folder), repeats, protocols=protocols, n_runs=n_runs, scatter=scatter)
                results.append({"design": design, "scatter": scatter, **shares})
                print(f"{design}, scatter {scatter}:", *(f"{name} {share:.1%}" for name, share in shares.items()))
    return {"coverage": results}


def predicted_gains(formula, surfaces):
    """Over each cell's best static rate."""
    statics = np.linspace(0, surfaces.highest_rate, 71)[:, None, None] * surfaces.is_stage
    rates = surfaces.padded([np.array(formula.rates(cell.stages)) for cell in surfaces.cells])
    return surfaces(statics).min(0) - surfaces(rates)[0]


def left_out_gains(table):
    cells, gains = (whole := gather([table])).cells, {"fitted": [], "published": []}
    corpora = sorted({cell.corpus for cell in cells})
    if len(corpora) < 2:
        sys.exit(f"{table} has only one corpus, so none can be left out.")
    for corpus in corpora:
        kept = [cell.corpus != corpus for cell in cells]
        rest = {name: list(compress(getattr(whole, name), kept)) for name in ("cells", "records")}
        frozen = fit_formula(replace(whole, **rest))
        # The surfaces that judge a formula share no run with those it was fitted on.
        judges = SurfaceFit([cell for cell in cells if cell.corpus == corpus]).surfaces
        print(f"Without {corpus}: {frozen.formula}")
        for name, formula in (("fitted", frozen.formula), ("published", PUBLISHED)):
            gains[name].extend(of_corpus := predicted_gains(formula, judges))
            print(f"  {name}: mean gain {of_corpus.mean():.4f}, least {of_corpus.min():.4f}, in {len(of_corpus)} cells")
    means = {name: float(np.mean(of_cells)) for name, of_cells in gains.items()}
    return {"mean_gain": means, "ratio": means["fitted"] / means["published"]}


def spoilt_fits(table, loss, repeats):
    """How far one run at this loss moves the rates, in three cells of nine real runs that lie near their best."""
    whole, moves = pd.read_parquet(table), []
    finals = whole[whole.stage == whole.groupby("cell").stage.transform("max")]
    pool = finals[finals.groupby("cell").val_loss.rank(pct=True) < 0.4]
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:

        def rates(rows):
            rows.to_parquet(path := Path(folder, "results.parquet"))
            frozen = fit_formula(gather([path]))
            return np.concatenate([frozen.formula.rates(cell.stages) for cell in frozen.cells])

        while len(moves) < repeats:
            cells = rng.choice(pool.cell.unique(), 3, replace=False)
            runs = pool[pool.cell.isin(cells)].groupby("cell").sample(9, random_state=rng)[["cell", "run"]]
            rows, (cell, run) = whole.merge(runs), runs.iloc[rng.integers(len(runs))]
            is_bad = (rows.cell == cell) & (rows.run == run)
            try:
                without = rates(rows[~is_bad])
            except InputError:  # these cells cannot identify a formula
                continue
            moves.append(np.abs(rates(rows.assign(val_loss=rows.val_loss.mask(is_bad, loss))) - without).max())
    return {"largest_move": max(moves), "share_unmoved": float(np.mean(np.equal(moves, 0)))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", type=Path, help="a results table with two or more corpora")
    parser.add_argument("--repeats", type=int, default=100, help="synthetic tables for each design")
    parser.add_argument("--spoil", type=float, metavar="LOSS", help="give one run this final loss")
    arguments = parser.parse_args()
    if arguments.spoil:
        print(json.dumps(spoilt_fits(arguments.table, arguments.spoil, arguments.repeats)))
    else:
        print(json.dumps(left_out_gains(arguments.table) if arguments.table else coverage(arguments.repeats)))
