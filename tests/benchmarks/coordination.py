"""What a job spends on each trial apart from training, and how busy that lets it keep many workers.

The job is a real search on its own TLS cluster. Its workers are Dask workers that share one other process, and its
runs only sleep. The clock starts once all have joined, and the sampler's time is measured apart.

python tests/benchmarks/coordination.py cost [--postgres]
python tests/benchmarks/coordination.py busy [--workers 64] [--seconds 5] [--sampler guided]
"""

import argparse
import json
import logging
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[2]))

import optuna

import dropout_decay as dd
from dropout_decay.search.cluster.executor import DaskExecutor
from dropout_decay.studies.job.folder import Job
from tests.search.cluster.support import running_postgres

N_CELLS = 8


def serve(folder, n_workers):
    logging.disable(logging.INFO)
    with ThreadPoolExecutor(n_workers) as pool:
        list(pool.map(lambda _: dd.worker(folder), range(n_workers)))


def sleeping_cells(seconds):
    def train(schedule, seed):
        time.sleep(seconds)
        return [3.0, 3.0, 3 + sum((rate - 0.2) ** 2 for rate in schedule.dropout)]

    sizes = {"params": 10_000, "unique_tokens": [200, 400, 1600]}
    return [dd.OwnCell(train, model="asleep", corpus="none", stage_tokens=1000 + n, **sizes) for n in range(N_CELLS)]


def measure(folder, args, storage):
    rounds, asking = [], [0.0]
    train, ask = DaskExecutor.train, optuna.Study.ask

    def mark(n_runs=0):
        rounds.append([time.perf_counter(), time.process_time(), asking[0], n_runs])

    def timed_train(executor, tasks):
        while not rounds and len(executor.workers()) < args.workers:
            executor._read_inbox()
        mark(sum(len(task.runs) for task in tasks))
        return train(executor, tasks)

    def timed_ask(*arguments):
        began = time.perf_counter()
        trial = ask(*arguments)
        asking[0] += time.perf_counter() - began
        return trial

    workers = multiprocessing.get_context("spawn").Process(target=serve, args=(folder / "out", args.workers))
    workers.start()
    search = {"sampler": args.sampler, "batch": args.batch, "trials": args.batch * (args.rounds), "leaders": 0}
    places = {"output_dir": folder / "out", "cache_dir": folder / "cache", "storage": storage}
    try:
        with (
            patch.object(DaskExecutor, "train", timed_train),
            patch.object(optuna.Study, "ask", timed_ask),
            patch.object(Job, "record_report", lambda *_: mark()),  # by then Optuna's storage has every trial
        ):
            dd.run_search(dd.Study(search=search), cells=sleeping_cells(args.seconds), workers=0, **places)
    finally:
        workers.kill()
    wall, processor, sampler = (rounds[-1][at] - rounds[0][at] for at in range(3))
    n_trials = args.rounds * args.batch * N_CELLS
    found = {"storage": "postgres" if storage else "sqlite", "trials": n_trials, "workers": args.workers}
    found["sampler_ms_per_trial"] = round(1000 * asking[0] / n_trials, 1)
    if args.seconds:  # from the start of the first round to the start of the last
        asleep = sum(of[3] for of in rounds[:-2]) * args.seconds
        return found | {"busy": round(asleep / args.workers / (rounds[-2][0] - rounds[0][0]), 3)}
    return found | {
        "other_ms_per_trial": round(1000 * (wall - sampler) / n_trials, 1),
        "job_cpu_ms_per_trial": round(1000 * processor / n_trials, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_subparsers(required=True)
    for name, (workers, seconds, rounds) in {"cost": (8, 0, 6), "busy": (64, 5, 5)}.items():
        kind = kinds.add_parser(name)
        kind.add_argument("--workers", type=int, default=workers)
        kind.add_argument("--seconds", type=float, default=seconds)
        kind.add_argument("--rounds", type=int, default=rounds)
        kind.add_argument("--batch", type=int, default=8)
        kind.add_argument("--sampler", default="random")
        kind.add_argument("--postgres", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, running_postgres() if args.postgres else nullcontext() as server:
        print(json.dumps(measure(Path(scratch), args, server and server.url)))


if __name__ == "__main__":
    main()
