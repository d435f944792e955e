"""Does a short joint search find what a long one by Optuna's GP does?

    python tests/benchmarks/joint.py CORPUS --cell 2x4x80/3000/150

Both search dropout and weight decay by stage, the learning rate, its warm-up and its cool-down, over the ranges of the
`recipe` preset. Each names its winner as usual, and the winners are then trained on fresh seeds.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from formulas import sizes_of

from dropout_decay import load_study, run
from dropout_decay.studies.commands.search import open_search_job, search_in
from dropout_decay.studies.config.overrides import resolve
from dropout_decay.studies.job.folder import prepare_cells


def winner(study, **settings):
    """The search alone, without its static control."""
    study, placement = resolve("search", study, **settings)
    cells = prepare_cells(study.search_cells(), placement)
    with open_search_job("calibrate", study, cells, placement) as job:
        return search_in(job, study, cells, has_control=False).studies[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--cell", default="2x4x80/3000/150")
    parser.add_argument("--trials", type=int, nargs=2, default=[12, 100], metavar=("GUIDED", "GP"))
    parser.add_argument("--study-seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--gp-seeds", type=int, nargs="+", default=[0, 1, 2], help="the study seeds of the GP")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1001, 1009), help="of the comparison")
    parser.add_argument("--device")
    arguments = parser.parse_args()

    preset, shared = load_study("recipe"), {"corpus": arguments.corpus, "device": arguments.device}
    protocol = preset.protocol.replace(**sizes_of(arguments.cell))
    study = preset.replace(cells=(), protocol=protocol, search={"knobs": preset.search.knobs})
    searches = zip(("guided", "gp"), arguments.trials, (arguments.study_seeds, arguments.gp_seeds), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        found = {
            (name := f"{sampler}_{seed}"): winner(
                study, sampler=sampler, trials=trials, seed=seed, output_dir=Path(folder, name), **shared
            )
            for sampler, trials, seeds in searches
            for seed in seeds
        }
        schedules = {name: of.schedule for name, of in found.items()}
        runs = run(study, schedules=schedules, seeds=list(arguments.seeds), output_dir=folder, **shared).runs
    for name, search in found.items():
        fresh = statistics.fmean(of.val_loss[-1] for of in runs if of.schedule == name)
        losses = {"first_trial": search.first_loss, "winner": search.winner_loss, "on_fresh_seeds": fresh}
        print(json.dumps({"search": name, **losses, "schedule": search.schedule}))


if __name__ == "__main__":
    main()
