"""Hold a formula out for real, cell by cell, and print its gains in each as a line of JSON.

    python tests/benchmarks/formulas.py tuned default --corpora CORPUS... --cells 2x4x80/3000/150 2x4x80/20000x20

A cell is model/first cap/steps per stage, with five caps that double, or model/tokens x epochs for a fixed corpus. The
rest of the protocol is that of --study. Later formulas are only run beside the first, which spares tuning their
controls. On a fixed corpus they give way to the usual settings: dropout 0.1 and weight decay 0.1, under the first
formula's learning-rate schedule.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from dropout_decay import holdout, run
from dropout_decay.studies.claims.statistics import paired_gain


def sizes_of(cell):
    model, cap, *steps = cell.split("/")
    if not steps:
        tokens, epochs = cap.split("x")
        return {"model": model, "stream_token_caps": [int(tokens)] * 3, "epochs": float(epochs)}
    caps = [int(cap) << stage for stage in range(5)]
    return {"model": model, "stream_token_caps": caps, "stage_steps": int(steps[0])}


def gains_over_rivals(held_out, formulas, study, **settings):
    own = held_out.schedules[held_out.candidate]
    schedules = {"own": own}
    if "epochs" in settings:
        schedules["usual"] = own | {name: [0.1] * len(own["dropout"]) for name in ("dropout", "weight_decay")}
        formulas = []
    losses = defaultdict(list)
    for of in run(study, schedules=schedules, dropout_rates=[], formulas=formulas, **settings).runs:
        losses[of.schedule].append(of.val_loss[-1])
    return {name: asdict(paired_gain(rival, losses["own"])) for name, rival in losses.items() if name != "own"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formulas", nargs="+")
    parser.add_argument("--corpora", nargs="+", required=True)
    parser.add_argument("--cells", nargs="+", required=True)
    parser.add_argument("--study", default="quick")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1001, 1002, 1003, 1004])
    parser.add_argument("--dropout-rates", type=float, nargs="+")
    parser.add_argument("--selection-seeds", type=int)
    parser.add_argument("--device")
    parser.add_argument("--cache-gib", type=float)
    parser.add_argument("--output-dir", type=Path)
    settings = vars(parser.parse_args())
    formulas, corpora, cells, study = map(settings.pop, ("formulas", "corpora", "cells", "study"))
    tuning = {name: settings.pop(name) for name in ("dropout_rates", "selection_seeds")}

    with tempfile.TemporaryDirectory() as scratch:
        settings["output_dir"] = settings["output_dir"] or scratch
        for corpus, cell in ((corpus, cell) for corpus in corpora for cell in cells):
            sizes = sizes_of(cell)
            sizes |= {"models": sizes.pop("model"), "corpus": corpus}
            report = holdout(formulas[0], study, **sizes, **settings, **tuning)
            first = report.cells[0]
            row = {"cell": first.cell, "schedules": first.schedules, "split": first.split and asdict(first.split)}
            row["comparisons"] = list(map(asdict, report.comparisons))
            row["rivals"] = gains_over_rivals(first, formulas[1:], study, **sizes, **settings)
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
