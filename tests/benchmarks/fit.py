"""Check the fit: how often its intervals cover planted truths, or its gain on a table's left-out corpora.

    python tests/benchmarks/fit.py [--repeats 100]
    python tests/benchmarks/fit.py TABLE

The last line is JSON.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))

from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.search.fit.corrections import SurfaceFit
from dropout_decay.search.fit.evidence import Evidence, gather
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
    cells, gains = gather([table]).cells, {"fitted": [], "published": []}
    corpora = sorted({cell.corpus for cell in cells})
    if len(corpora) < 2:
        sys.exit(f"{table} has only one corpus, so none can be left out.")
    for corpus in corpora:
        frozen, _ = fit_formula(Evidence([cell for cell in cells if cell.corpus != corpus]))
        # The surfaces that judge a formula share no run with those it was fitted on.
        judges = SurfaceFit([cell for cell in cells if cell.corpus == corpus]).surfaces
        print(f"Without {corpus}: {frozen.formula}")
        for name, formula in (("fitted", frozen.formula), ("published", PUBLISHED)):
            gains[name].extend(of_corpus := predicted_gains(formula, judges))
            print(f"  {name}: mean gain {of_corpus.mean():.4f}, least {of_corpus.min():.4f}, in {len(of_corpus)} cells")
    means = {name: float(np.mean(of_cells)) for name, of_cells in gains.items()}
    return {"mean_gain": means, "ratio": means["fitted"] / means["published"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", type=Path, help="a results table with two or more corpora")
    parser.add_argument("--repeats", type=int, default=100, help="synthetic tables for each design")
    arguments = parser.parse_args()
    print(json.dumps(left_out_gains(arguments.table) if arguments.table else coverage(arguments.repeats)))
