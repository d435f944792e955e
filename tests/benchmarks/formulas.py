"""Train a formula and the published one for real, and compare their gains over the best static rate.

    python tests/benchmarks/formulas.py FORMULA CORPUS... --cells 2x4x80/3000/150 3x4x96/6000/150

A cell is model/first cap/steps per stage, with five caps that double, under the protocol of --study. Each is a
holdout of both formulas, which share their controls and seeds.
"""

import argparse
import json
import statistics
import tempfile

from dropout_decay import holdout


def sizes_of(cell):
    model, cap, steps = cell.split("/")
    return {"model": model, "stream_token_caps": [int(cap) << stage for stage in range(5)], "stage_steps": int(steps)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formula")
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--cells", nargs="+", required=True)
    parser.add_argument("--study", default="quick")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1001, 1002, 1003, 1004])
    parser.add_argument("--dropout-rates", type=float, nargs="+")
    parser.add_argument("--selection-seeds", type=int)
    parser.add_argument("--output-dir")
    settings = vars(parser.parse_args())
    formula, corpora, cells, study = map(settings.pop, ("formula", "corpora", "cells", "study"))

    gains = []
    with tempfile.TemporaryDirectory() as scratch:
        settings["output_dir"] = settings["output_dir"] or scratch
        for corpus in corpora:
            for cell in cells:
                sizes = sizes_of(cell)
                sizes["models"] = sizes.pop("model")
                published, ours = (
                    holdout(of, study, corpus=corpus, **sizes, **settings) for of in ("published", formula)
                )
                gains.append((published.comparisons[0].gain, ours.comparisons[0].gain))
                row = {"cell": f"{ours.cells[0].corpus}/{cell}", "best_static": ours.comparisons[0].control_dropout[0]}
                row["rates"] = [round(rate, 3) for rate in ours.cells[0].dropout]
                for name, found in [
                    ("published", published.comparisons[0]),
                    *((of.control, of) for of in ours.comparisons),
                ]:
                    row[f"gain of {name}" if name == "published" else f"gain over {name}"] = [
                        round(value, 4) for value in (found.gain, found.low, found.high)
                    ]
                print(json.dumps(row), flush=True)
    published_gain, gain = map(statistics.fmean, zip(*gains, strict=True))
    print(json.dumps({"published_gain": published_gain, "gain": gain, "ratio": gain / published_gain}))


if __name__ == "__main__":
    main()
