"""What a job spends on each trial apart from training: asking, queueing, recording and telling.

Its workers here are threads of this process that answer at once, so the job itself is the only limit.

python tests/benchmarks/coordination.py [--cells 8] [--trials 48]
"""

import argparse
import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from dropout_decay import load_study, status
from dropout_decay.model.run import Losses
from dropout_decay.search.cluster.queue import Queue
from dropout_decay.search.database import Database
from dropout_decay.search.runs.ledger import Ledger
from tests.search.cluster.support import Command, running_postgres, runs_finished
from tests.support import TINY_STUDY, made_up_text


def answer_at_once(database, job, number, has_ended):
    """The seconds that taking and delivering each stack took."""
    seconds, name = [], f"elsewhere:{number}"
    with closing(Queue(database, job)) as queue:
        while not has_ended():
            began = time.perf_counter()
            queue.beat(name, "cpu", 0)
            if (request := queue.next_request()) and (taken := queue.take(name, *request, queue.fair_share(1))).runs:
                losses = {
                    key: Losses(
                        (3.0, 3.0, 3 + sum((p - 0.2) ** 2 for p in run.schedule.dropout) + random.gauss(0, 0.002)),
                        (3.0,) * 3,
                        3.0,
                        (),
                    )
                    for key, run in taken.runs.items()
                }
                queue.deliver(losses, dict.fromkeys(losses, 3))
                seconds.append(time.perf_counter() - began)
            else:
                time.sleep(0.2)
    return seconds


def measure(folder, server, n_trials, n_workers):
    out = folder / ("postgres" if server else "sqlite")
    flags = ["--workers", 0, "--trials", n_trials, "--output-dir", out, "--cache-dir", "cache"]
    job = Command(folder / "job.log", "search", "many.toml", *flags, *(["--storage", server.url] if server else []))
    job.when(out, lambda found: found.cells)
    database = Database.of_server(server.url) if server else Database.of_file(out / "queue.db")
    name, began = Ledger(out).folder.job, time.perf_counter()
    with ThreadPoolExecutor(n_workers) as pool:
        workers = [
            pool.submit(answer_at_once, database, name, n, (out / "search.json").exists) for n in range(n_workers)
        ]
        stacks = sorted(seconds for worker in workers for seconds in worker.result())
    seconds = time.perf_counter() - began
    job.finish()
    return {
        "storage": out.name,
        "job_ms_per_trial": round(1000 * seconds / runs_finished(status(out))),
        "worker_ms_per_stack": round(1000 * stacks[len(stacks) // 2]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=8)
    parser.add_argument("--trials", type=int, default=48)
    parser.add_argument("--workers", type=int, default=8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "first.txt").write_text(made_up_text(0))
        (folder / "tiny.toml").write_text(TINY_STUDY)
        study = load_study(folder / "tiny.toml")
        cells = [{"stage_steps": 20 + number} for number in range(args.cells)]
        (folder / "many.toml").write_text(study.replace(cells=cells, search=study.search.replace(leaders=0)).to_toml())
        for storage in (nullcontext(), running_postgres()):
            with storage as server:
                print(json.dumps(measure(folder, server, args.trials, args.workers)), flush=True)


if __name__ == "__main__":
    main()
