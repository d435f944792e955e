"""Jobs on someone else's Dask cluster. The tests share its two worker processes, which have separate caches."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import dask
import pandas as pd
import pytest
from distributed import Client, Security, get_worker

import dropout_decay as dd
from dropout_decay.model.kept import load_model
from dropout_decay.search.cluster.network import Scheduler, running
from dropout_decay.search.cluster.tasks import pack
from dropout_decay.search.runs.runner import Request
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.job.folder import open_job, prepare_cells
from tests.search.cluster.support import ROOT, outcome, wait_until

SMALL = {"stage_steps": 4, "device": "cpu"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Dask's own command starts the workers, in folders from which they see nothing of a job."""
    scheduler = tmp_path_factory.mktemp("scheduler") / "scheduler.json"
    local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    with ExitStack() as cleanup:
        for role in ("scheduler", "worker", "worker"):
            own = ["--port", "0"] if role == "scheduler" else ["--no-nanny", "--nthreads", "2"]
            command = [sys.executable, "-m", "dask", role, "--scheduler-file", scheduler, *local, *own]
            home = tmp_path_factory.mktemp(role)
            environment = os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(home), "OMP_NUM_THREADS": "1"}
            log = cleanup.enter_context((home / "log").open("w"))
            process = cleanup.enter_context(subprocess.Popen(command, cwd=home, env=environment, stderr=log))
            cleanup.callback(process.kill)
        found = cleanup.enter_context(Client(scheduler_file=scheduler, timeout=120, set_as_default=False))
        found.wait_for_workers(2, timeout=120)
        yield found


def own_cell(train, stage_tokens=100):
    sizes = {"params": 1000, "unique_tokens": [100, 200], "stage_tokens": stage_tokens}
    return dd.OwnCell(train, model="mine", corpus="text", version="1", **sizes)


def test_a_joint_search_of_shared_scope_with_a_pruner_is_the_same_on_workers(client, tiny, tmp_path):
    study = dd.load_study(tiny)
    wide = {"scope": "shared", "family": "pressure", "sampler": "random", "pruner": "median", "leaders": 1}
    search = study.search.replace(**wide, knobs={"cooldown": (0.0, 0.5)})
    study = study.replace(search=search, cells=study.cells[::2])
    alone = dd.run_search(study, output_dir=tmp_path / "alone", **SMALL)
    shared = dd.run_search(study, output_dir=tmp_path / "shared", scheduler=client.scheduler.address, **SMALL)
    assert (shared.studies, shared.comparisons) == (alone.studies, alone.comparisons)
    assert outcome(shared.output_dir) == outcome(alone.output_dir)


def test_a_branch_goes_to_the_worker_that_has_its_checkpoint(client, tiny, tmp_path):
    study, placement, seeds = dd.load_study(tiny), Placement(client=client, device="cpu"), itertools.count(100)
    (cell,) = prepare_cells([(study.open_corpus(), study.protocol.replace(stage_steps=4))], placement)
    with open_job(tmp_path, placement, [cell]) as job:

        def stages_trained(rates, seeds):
            before = job.runner.stages_trained
            job.runner.train([Request(cell, [dd.Schedule("any", rates)], seeds, "run")])
            return job.runner.stages_trained - before

        wait_until(lambda: stages_trained([0, 0, 0], [next(seeds)]) and len(job.runner.executor.workers()) == 2)
        assert stages_trained([0.31, 0.21, 0.11], [1, 2]) == 6  # one on each worker
        assert [stages_trained([0.31, 0.21, 0.0], [seed]) for seed in (1, 2)] == [1, 1]
        assert stages_trained([0.31, 0.0, 0.0], [1, 2]) == 4


def test_weights_come_back_and_the_cluster_is_left_as_it_was(client, tiny, tmp_path):
    schedules = {"one": [0.3, 0.2, 0.1], "the same": [0.3, 0.2, 0.1], "other": [0.3, 0.0, 0.0]}
    settings = {"schedules": schedules, "seeds": [1, 2], "keep_weights": True, **SMALL}
    others = client.submit(sum, [1, 2])
    for name, placement in {"alone": {}, "shared": {"client": client}}.items():
        dd.run(tiny, output_dir=tmp_path / name, **settings, **placement)
    alone, shared = (sorted(tmp_path.glob(f"{name}/weights/*/*")) for name in ("alone", "shared"))
    assert len(shared) == 6 and [path.name for path in shared] == [path.name for path in alone]
    for ours, theirs in zip(map(load_model, shared), map(load_model, alone), strict=True):
        assert (ours.run, ours.losses) == (theirs.run, theirs.losses)
        assert all(a.equal(b) for a, b in zip(ours.weights, theirs.weights, strict=True))

    def jobs_kept():
        from dropout_decay.search.cluster.tasks import _HOSTS

        return [name for host in _HOSTS.values() for name in host.jobs]

    assert (others.result(), client.list_datasets()) == (3, ())
    assert list(client.run(jobs_kept).values()) == [[], []]
    assert not (tmp_path / "shared/join.json").exists()


def test_cells_that_differ_only_in_name_share_their_runs(client, workspace, tiny, tmp_path):
    corpora = [workspace / "second.txt", shutil.copy(workspace / "second.txt", tmp_path / "copy.txt")]
    report = dd.holdout("published", tiny, corpus=corpora, client=client, output_dir=tmp_path / "out", **SMALL)
    gains = [of.gain for of in report.comparisons]
    assert gains[: len(gains) // 2] == gains[len(gains) // 2 :]


def test_cells_on_one_corpus_carry_its_tokens_once(tiny):
    study = dd.load_study(tiny)
    protocols = [study.protocol.replace(stream_token_caps=(200, 400, cap)) for cap in (800, 1200, 1600)]
    cells = prepare_cells([(study.open_corpus(), protocol) for protocol in protocols], Placement())
    for split in (cells[0].corpus.splits.train, cells[0].corpus.splits.val):
        assert pack(cells).count(split.tobytes()) == 1


def test_a_function_is_sent_to_each_worker_once(client, tmp_path):
    class Counted:
        def __reduce__(self):
            return lambda path: os.close(os.open(f"{path}/{os.getpid()}", os.O_CREAT | os.O_EXCL)), (str(tmp_path),)

    def train(schedule, seed, carried=Counted()):  # noqa: B008
        time.sleep(0.2)
        return [3.0, float(get_worker().address.rpartition(":")[2])]

    study = dd.Study(search={"trials": 12, "sampler": "random", "leaders": 0})
    report = dd.run_search(study, cells=[own_cell(train)], client=client, output_dir=tmp_path / "out")
    assert pd.read_parquet(report.output_dir / "results.parquet").query("stage == 2").val_loss.nunique() == 2
    assert len(list(tmp_path.glob("[0-9]*"))) == 2


def test_what_cannot_reach_the_workers_or_fails_there_is_named(client, tmp_path, monkeypatch):
    lock, study = threading.Lock(), dd.Study(search={"trials": 2, "leaders": 0})
    (tmp_path / "only_here.py").write_text("def train(schedule, seed): return [1.0, 1.0]")
    monkeypatch.syspath_prepend(tmp_path)
    from only_here import train

    for number, (function, message) in enumerate(
        [
            (lambda schedule, seed: lock, "cannot be sent to workers .*lock"),
            (train, "No worker is left.* was refused: ModuleNotFoundError: No module named 'only_here'"),
            (lambda schedule, seed: {}["absent"], "of text/mine/100/100, seed 1, failed: KeyError: 'absent'"),
        ]
    ):
        with pytest.raises(dd.InputError, match=message):
            dd.run_search(study, cells=[own_cell(function)], client=client, output_dir=tmp_path / str(number))
    with pytest.raises(dd.InputError, match="client is a Dask client"):
        dd.run_search(study, cells=[own_cell(train)], client="tcp://127.0.0.1:1")
    assert len(client.nthreads()) == 2


def test_a_worker_that_would_round_differently_is_passed_over(client, tiny, tmp_path):
    def set_version(version):
        from dropout_decay.search.cluster import tasks

        version, tasks.ENGINE_VERSION = tasks.ENGINE_VERSION, version
        return version

    unfit, settings = min(client.nthreads()), {"dropout_rates": [0.15, 0.25], "seeds": [1, 2], **SMALL}
    before = client.run(set_version, 99, workers=[unfit])[unfit]
    try:
        found = dd.run(tiny, output_dir=tmp_path / "out", client=client, **settings)
    finally:
        client.run(set_version, before, workers=[unfit])
    assert found.runs == dd.run(tiny, output_dir=tmp_path / "alone", **settings).runs
    (failure,) = dd.status(found.output_dir).failures
    assert failure.subject == f"worker {unfit}" and "has version 99" in failure.cause


def test_a_job_that_loses_its_scheduler_says_so(tmp_path):
    security = Security.temporary()
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),
        ThreadPoolExecutor(1) as pool,
        ExitStack() as cleanup,
    ):
        with running(Scheduler, host="127.0.0.1", security=security) as scheduler:
            client = cleanup.enter_context(
                Client(scheduler.address, security=security, timeout=2, set_as_default=False)
            )
            job = pool.submit(dd.run_search, cells=[own_cell(lambda *_: [1, 1])], client=client, output_dir=tmp_path)
            wait_until(lambda: job.done() or list(tmp_path.glob("study.db")))
        with pytest.raises(dd.InputError, match="scheduler is gone"):
            job.result()


SCRIPT = """
import asyncio, os
import dropout_decay as dd
from helpers import best_rate
import own_family

def train(schedule, seed):
    open(f"trained-by-{os.getpid()}", "w").close()
    return [3.0, 3 + sum((rate - best_rate(stage)) ** 2 for stage, rate in enumerate(schedule.dropout))]

cells = [
    dd.OwnCell(train, model="mine", corpus="text", params=size, unique_tokens=[100, 400], stage_tokens=tokens)
    for size, tokens in [(1000, 4000), (3000, 4000), (1000, 9000)]
]
study = dd.Study(search={"family": "cosine", "trials": 8, "leaders": 0}, fit={"forms": [["capacity", "first_stage"]]})

async def as_in_a_notebook():
    for name, workers in [("alone", None), ("shared", 1)]:
        dd.calibrate(study, cells=cells, workers=workers, output_dir=name, cache_dir=f"{name}-cache")

asyncio.run(as_in_a_notebook())
"""


def test_a_script_without_a_main_guard_calibrates_its_own_function_family_and_term_on_a_worker(tmp_path):
    shutil.copy(ROOT / "docs/examples/own_family.py", tmp_path)
    (tmp_path / "helpers.py").write_text("def best_rate(stage): return 0.4 - 0.3 * stage")
    (tmp_path / "script.py").write_text(SCRIPT)
    (cwd := tmp_path / "work").mkdir()
    (cwd / "statistics.py").write_text("raise SystemExit('imported the wrong module')")
    subprocess.run([sys.executable, "../script.py"], cwd=cwd, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert len(list(cwd.glob("trained-by-*"))) == 2
    assert (cwd / "shared/results.csv").read_text() == (cwd / "alone/results.csv").read_text()
    alone, shared = (json.loads((cwd / name / "formula.json").read_text())["formula"] for name in ("alone", "shared"))
    assert shared == alone and "first_stage" in shared["coefficients"]
