"""What does a joint schedule gain over a static control with the same tuning budget? Real searches, by sampler.

    python tests/benchmarks/joint.py CORPUS
    python tests/benchmarks/joint.py CORPUS... --study quick --cell 2x4x64/2000/100 --lr 2e-3 2e-2 --decay-scale 4

Both sides tune dropout, weight decay and the learning rate, under one warm-up and cool-down. The joint side has a
rate and a decay for each stage, and a ramp. The defaults are the reference protocol, which needs a GPU.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from formulas import sizes_of

from dropout_decay import load_study, run_search


def joint_study(arguments):
    study = load_study(arguments.study)
    knobs = {"ramp": 1, "lr": arguments.lr, "warmup": 0.03, "cooldown": 0.2}
    search = {"start": "default", "trials": arguments.trials, "leaders": 2, "leader_seeds": 1}
    return study.replace(
        cells=(),
        protocol=study.protocol.replace(**sizes_of(arguments.cell)),
        search=search | {"knobs": knobs | {"weight_decay": {"scale": arguments.decay_scale}}},
        holdout={"seeds": arguments.seeds},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--study", default="wikitext103")
    parser.add_argument("--cell", default="12x8x320/250000/1000", help="model/first cap/steps per stage")
    parser.add_argument("--lr", type=float, nargs=2, default=[7e-4, 6e-3])
    parser.add_argument("--decay-scale", type=float, default=2.0, help="decays reach 0.7 times this")
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--samplers", nargs="+", default=["guided"])
    parser.add_argument("--study-seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1001, 1002, 1003], help="of the comparison")
    arguments = parser.parse_args()

    study, means = joint_study(arguments), {}
    for sampler in arguments.samplers:
        found = []
        for corpus in arguments.corpora:
            for seed in arguments.study_seeds:
                with tempfile.TemporaryDirectory() as folder:
                    report = run_search(study, corpus=corpus, sampler=sampler, seed=seed, output_dir=folder)
                found += report.comparisons
                row = {
                    name: round(getattr(found[-1], name), 4) for name in ("loss", "control_loss", "gain", "low", "high")
                }
                winners = [{name: round(value, 4) for name, value in of.params.items()} for of in report.studies]
                facts = {"sampler": sampler, "corpus": corpus.stem, "study_seed": seed}
                print(json.dumps(facts | row | {"winners": winners, "notes": report.notes}), flush=True)
        means[sampler] = {
            name: statistics.fmean(getattr(of, name) for of in found) for name in ("loss", "control_loss", "gain")
        }
    print(json.dumps(means))


if __name__ == "__main__":
    main()
