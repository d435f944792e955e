"""Memory over one long study, and how quick the commands stay as its trials pile up.

python tests/benchmarks/scale.py [--trials 500 5000]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))

from dropout_decay import load_study, run_search, status
from dropout_decay.search.trials.search import Search
from tests.search.cluster.support import Command, runs_finished
from tests.support import TINY_STUDY, made_up_text

PLACES = ["--output-dir", "long", "--cache-dir", "cache", "--device", "cpu"]


def seconds_of(folder, *arguments):
    began = time.perf_counter()
    Command(folder / "commands.log", *arguments).finish()
    return round(time.perf_counter() - began, 2)


def memory_while_searching(folder, n_trials):
    """MiB resident at each fifth of the way."""
    job, readings = Command(folder / "search.log", "search", "one.toml", "--trials", n_trials, *PLACES), {}
    for mark in range(n_trials // 5, n_trials + 1, n_trials // 5):
        job.when(folder / "long", lambda found, mark=mark: runs_finished(found) >= mark - 12 or time.sleep(0.3), 3600)
        readings[mark] = round(psutil.Process(job.pid).memory_info().rss / 2**20)
    job.finish()
    return readings


def seconds_to_ask(folder, n_trials):
    """For one trial, in five further batches."""
    ask, times = Search._ask, []

    def timed(search, number):
        began, trial = time.perf_counter(), ask(search, number)
        times.append(time.perf_counter() - began)
        return trial

    Search._ask = timed
    run_search(folder / "one.toml", trials=n_trials + 20, output_dir=folder / "long", cache_dir=folder / "cache")
    Search._ask = ask
    return round(median(times), 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--folder", type=Path, help="keep the files here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.folder or Path(scratch)).mkdir(exist_ok=True)
        (folder / "first.txt").write_text(made_up_text(0))
        (folder / "tiny.toml").write_text(TINY_STUDY)
        study = load_study(folder / "tiny.toml")
        (folder / "one.toml").write_text(study.replace(cells=()).to_toml())
        run_search(study.replace(cells=study.cells[1:]), output_dir=folder / "others", cache_dir=folder / "cache")
        for n_trials in args.trials:
            began = time.perf_counter()
            figures = {"trials": n_trials, "mib": memory_while_searching(folder, n_trials)}
            figures |= {
                "search": round(time.perf_counter() - began),
                "status": seconds_of(folder, "status", "long"),
                "fit": seconds_of(folder, "fit", "long", "others", "--out", "formula.json"),
                "report": seconds_of(folder, "report", "long"),
                "resume": seconds_of(folder, "search", "one.toml", "--trials", n_trials, *PLACES),
                "ask": seconds_to_ask(folder, n_trials),
            }
            assert status(folder / "long").state == "finished"
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
