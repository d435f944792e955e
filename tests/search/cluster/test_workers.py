import json
import random
import shutil
import signal
import time
from contextlib import ExitStack, closing, suppress
from urllib.request import urlopen

import psutil
import pytest
import sqlalchemy

from dropout_decay import InputError, holdout, load_study, run, run_search, status, worker
from dropout_decay.search.cluster.queue import MOST_RETRIES, Queue
from dropout_decay.search.database import Database
from tests.search.cluster.support import PASSWORD, free_port, outcome, process_of, runs_finished, trials, wait_until

ONE_RUN = ["--dropout-rates", 0.1, "--seeds", 1, "--device", "cpu", "--output-dir", "out", "--cache-dir", "cache"]


def assert_exactly_the_budget(found):
    assert [len(of_study) for of_study in found.values()] == [16] * 3
    for of_study in found.values():
        assert {state for state, *_ in of_study} == {"COMPLETE"}
        assert len({str(params) for _, params, *_ in of_study}) == 16


def busy(found):
    return [worker for worker in found.workers if worker.runs]


def test_eight_workers_on_sqlite_with_one_killed_and_the_dashboard_open(start, longer, undisturbed, tmp_path):
    job, out, port = start(*longer, "--workers", 8), tmp_path / "out", free_port()
    wait_until((out / "study.db").exists)
    dashboard = start("dashboard", out, "--port", port)
    killed = busy(job.when(out, busy))[0]
    process_of(killed).kill()
    wait_until(lambda: "The dashboard is at" in dashboard.output())
    while job.poll() is None:
        with urlopen(f"http://127.0.0.1:{port}/api/studies/1") as answer:
            assert json.load(answer)["name"].startswith("first/")
        time.sleep(0.2)
    job.finish()
    assert_exactly_the_budget(trials(f"sqlite:///{out}/study.db"))
    assert outcome(out) == outcome(undisturbed)
    assert [(of.subject, of.cause) for of in status(out).failures] == [
        (f"worker {killed.name}", "was killed by SIGKILL")
    ]


def test_one_worker_gives_the_trials_and_bits_of_a_job_without_any(start, longer, undisturbed, tmp_path):
    start(*longer, "--workers", 1).finish()
    assert outcome(tmp_path / "out") == outcome(undisturbed)
    assert trials(f"sqlite:///{tmp_path}/out/study.db") == trials(f"sqlite:///{undisturbed}/study.db")


def test_four_workers_on_postgres_with_one_killed_and_the_server_restarted(
    start, longer, undisturbed, postgres, tmp_path
):
    job, out = start(*longer, "--storage", postgres.url, "--workers", 0, "--json"), tmp_path / "out"
    workers = [start("worker", "--storage", postgres.url, "--cache-dir", f"cache{number}") for number in range(4)]
    killed = process_of(busy(job.when(out, busy))[0])
    killed.kill()
    postgres.crash()
    try:
        job.when(out, lambda _: "Waiting up to" in job.output())
    finally:
        postgres.start()
    job.finish()
    for survivor in (process for process in workers if process.pid != killed.pid):
        assert "The job has finished." in survivor.finish()
    assert_exactly_the_budget(trials(postgres.optuna_url, prefix=job.output().split("--job ")[1].split()[0]))
    assert outcome(out) == outcome(undisturbed)
    assert not (out / "study.db").exists()

    dashboard = start("dashboard", out, "--port", port := free_port(), env={"PGPASSWORD": PASSWORD})
    wait_until(lambda: "The dashboard is at" in dashboard.output())
    with urlopen(f"http://127.0.0.1:{port}/api/studies") as answer:
        assert "first/1x2x48/200/20" in answer.read().decode()
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert PASSWORD[-6:].encode() not in path.read_bytes(), path


def test_workers_die_with_their_job_which_resumes_without_waiting_for_them(start, longer, undisturbed, tmp_path):
    command, out = [*longer, "--workers", 2, "--heartbeat-seconds", 100_000], tmp_path / "out"
    job = start(*command)
    workers = job.when(out, lambda found: any(worker.runs for worker in found.workers)).workers
    processes = list(map(process_of, workers))
    job.kill()
    wait_until(lambda: not any(process.is_running() and process.status() != "zombie" for process in processes))
    start(*command).finish()
    assert outcome(out) == outcome(undisturbed)


def test_a_worker_suspended_past_its_heartbeat_loses_its_runs_and_counts_none_twice(start, tiny, postgres, tmp_path):
    flags, out = [*ONE_RUN, "--stage-steps", 400, "--storage", postgres.url], tmp_path / "out"
    job = start("run", tiny, *flags, "--workers", 0, "--heartbeat-seconds", 2, "--json")
    job.when(out, lambda found: found.state == "running")
    sleeper = start("worker", out, "--cache-dir", "own", env={"PGPASSWORD": PASSWORD})
    wait_until(lambda: list(tmp_path.glob("own/stages/*/losses/*/*.json")))
    sleeper.send_signal(signal.SIGSTOP)
    assert job.when(out, lambda found: found.failures).failures[0].cause == "was silent for 2 s"
    other = start("worker", out, "--storage", postgres.url)
    wait_until(lambda: list(tmp_path.glob("cache/stages/*/losses/*/*.json")))
    sleeper.send_signal(signal.SIGCONT)
    assert '"stages_trained": 3,' in job.finish()
    assert "The job has finished." in sleeper.finish() and "The job has finished." in other.finish()
    assert runs_finished(status(out)) == 1


def test_a_run_whose_workers_keep_dying_is_given_up_with_the_cause(start, tiny, tmp_path):
    job, out, dead = start("run", tiny, *ONE_RUN, "--stage-steps", 100_000, "--workers", 1), tmp_path / "out", set()
    for _ in range(MOST_RETRIES + 1):
        victim = busy(job.when(out, lambda found: {worker.name for worker in busy(found)} - dead))[0]
        process_of(victim).kill()
        dead.add(victim.name)
    assert "static_0.1 of first/1x2x32/200/100000, seed 1, failed: its worker died" in job.finish(2)
    found = status(out)
    assert (found.state, len(found.failures)) == ("failed", MOST_RETRIES + 2)


def test_a_run_that_raises_is_not_retried_and_the_same_command_tries_again(start, tiny, tmp_path, monkeypatch):
    command, out = ["run", tiny, *ONE_RUN, "--workers", 0], tmp_path / "out"
    job = start(*command)
    job.when(out, lambda found: found.state == "running")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("dropout_decay.model.gpt.stack.Stack._step", lambda stack: 1 / 0)
        worker(out)
    assert "seed 1, failed: ZeroDivisionError: division by zero" in job.finish(2)
    job = start(*command)
    job.when(out, lambda found: found.state == "running")
    assert worker(out).runs_trained == 1
    job.finish()


def test_a_worker_with_other_tokens_or_another_engine_is_refused(start, workspace, tiny, tmp_path, monkeypatch):
    corpus, copy, out = shutil.copy(workspace / "first.txt", tmp_path), tmp_path / "copy.txt", tmp_path / "out"
    job = start("run", tiny, *ONE_RUN, "--corpus", "first.txt", "--workers", 0)
    job.when(out, lambda found: found.state == "running")
    with pytest.raises(InputError, match="does not have the tokens of any cell"):
        worker(out, corpus=workspace / "second.txt")
    shutil.move(corpus, copy)
    shutil.copy(workspace / "second.txt", corpus)
    with pytest.raises(InputError, match=r"first.txt has other tokens here .*\n.* as --corpus"):
        worker(out)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="this worker has version 99"):
        patch.setattr("dropout_decay.search.cluster.worker.ENGINE_VERSION", 99)
        worker(out, corpus=copy)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"runs from cpu, .* cannot be paired .* mps"):
        patch.setattr("dropout_decay.model.devices.engine.present_devices", lambda: ["mps", "cpu"])
        worker(out, corpus=copy, device="mps")
    assert "cannot be paired" in job.when(out, lambda found: "paired" in str(found.failures)).failures[-1].cause
    assert worker(out, corpus=copy).runs_trained == 1
    job.finish()


def test_workers_serve_a_joint_search_of_shared_scope_with_a_pruner(tiny, tmp_path):
    study = load_study(tiny)
    wide = {"scope": "shared", "family": "pressure", "sampler": "random", "pruner": "median", "leaders": 1}
    search = study.search.replace(**wide, knobs={"cooldown": (0.0, 0.5)})
    study = study.replace(search=search, cells=study.cells[::2], protocol=study.protocol.replace(stage_steps=4))
    alone, shared = (
        run_search(study, output_dir=tmp_path / name, cache_dir=tmp_path / f"{name}-cache", device=device)
        for name, device in (("alone", "cpu"), ("shared", ["cpu", "cpu"]))
    )
    assert (shared.studies, shared.comparisons) == (alone.studies, alone.comparisons)
    assert len(list((tmp_path / "shared/logs").iterdir())) == 2


def test_a_job_moves_to_a_server_whose_connections_keep_breaking(calibration, tiny, postgres, tmp_path):
    folder = shutil.copytree(calibration.output_dir, tmp_path / "moved")
    rng, broken = random.Random(0), []

    def break_some(connection, cursor, statement, *details):
        if rng.random() < 0.012:
            broken.append(statement)
            cursor.connection.close()

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", break_some)
    try:
        report = run_search(tiny, output_dir=folder, storage=postgres.url, workers=0)
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", break_some)
    assert len(broken) > 20
    assert (report.studies, report.stages_trained) == (calibration.studies, 0)
    assert trials(postgres.optuna_url, prefix="moved-") == trials(f"sqlite:///{calibration.output_dir}/study.db")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers -1", "greater than or equal to 0"),
        ("--workers 1 --device cpu,cpu", "idle"),
        ("--device cpu,cuda:99", "not available"),
        ("--workers 0 --device cuda:1", "kind of device"),
        ("--workers 2 --keep-weights", "without workers"),
        ("--slurm --workers 2", "--slurm needs --storage"),
        ("--slurm --storage postgresql://me:secret@127.0.0.1/db", "--slurm needs --workers"),
        ("--storage me:secret", "not a database URL"),
        ("--storage mysql://me:secret@127.0.0.1/db", "takes PostgreSQL"),
        ("--storage postgresql://me:a@secret@127.0.0.1/db", "%40"),
        ("--storage postgresql://me@127.0.0.1:5432/db?password=top@secret", "%40"),
        ("--storage postgresql://me@127.0.0.1/db?sslpassword=secret", "in the clear"),
        ("--storge=postgresql://me:secret@127.0.0.1/db", "Did you mean '--storage'"),
        ("--corpus postgresql://me:secret@127.0.0.1/db", "me:***@"),
    ],
)
def test_a_bad_placement_is_refused_early_and_shows_no_password(cli, tiny, tmp_path, flags, message):
    error = cli("run", tiny, *flags.split(), status=2)
    assert message in error and "secret" not in error
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("form", ["researcher:secret@{}", "researcher@{}?password=secret"])
def test_a_wrong_password_is_refused_at_once_and_not_shown(cli, tiny, postgres, tmp_path, form):
    error = cli("run", tiny, "--storage", "postgresql://" + form.format(postgres.address.split("@")[1]), status=2)
    assert "password authentication failed" in error and "secret" not in error
    assert list(tmp_path.iterdir()) == []


def test_a_job_without_workers_says_how_to_take_some(calibration, tiny, tmp_path):
    run(tiny, dropout_rates=[0.1], seeds=[1], stage_steps=1, output_dir=tmp_path)
    with pytest.raises(InputError, match="again with --workers N"):
        worker(tmp_path)
    with pytest.raises(InputError, match=r"me:\*\*\*@127"):
        status("postgresql://me:top secret@127.0.0.1/db")


def test_a_folder_keeps_to_one_engine_whatever_a_worker_chose_before(start, tiny, tmp_path, monkeypatch):
    flags, out = [*ONE_RUN[:4], "--output-dir", "out", "--stage-steps", 3], tmp_path / "out"
    job = start("run", tiny, *flags, "--workers", 0, "--precision", "bfloat16")
    job.when(out, lambda found: found.cells)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dropout_decay.model.gpt.stack.Stack._step", lambda stack: signal.default_int_handler(0, None))
        worker(out, device="cpu")
    job.kill()
    job.wait()
    settings = {"dropout_rates": [0.1], "seeds": [1], "stage_steps": 3, "device": "cpu", "precision": "float32"}
    found = run(tiny, output_dir=out, cache_dir=tmp_path / "cache", workers=1, **settings)
    assert found.runs == run(tiny, output_dir=tmp_path / "alone", **settings).runs
    with pytest.raises(InputError, match="cannot be paired"):
        run(tiny, output_dir=out, workers=0, **settings | {"precision": "bfloat16"})


def test_cells_that_differ_only_in_name_share_their_runs_beside_a_users_modules(workspace, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "statistics.py").write_text("raise SystemExit('imported the wrong module')")
    corpora = [workspace / "second.txt", shutil.copy(workspace / "second.txt", "copy.txt")]
    report = holdout("published", tiny, corpus=corpora, stage_steps=3, workers=1, cache_dir="cache")
    assert [of.gain for of in report.comparisons[:3]] == [of.gain for of in report.comparisons[3:]]


def test_a_job_leaves_on_sigterm_although_its_server_hangs(start, longer, postgres, tmp_path):
    job = start(*longer, "--storage", postgres.url, "--workers", 0)
    job.when(tmp_path / "out", lambda found: len(found.cells) == 3)
    server = psutil.Process(int((postgres.folder / "data/postmaster.pid").read_text().split()[0]))
    with ExitStack() as cleanup:
        for process in [server, *server.children()]:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                cleanup.callback(process.resume)
        time.sleep(0.5)
        job.terminate()
        job.finish(143, seconds=60)
    with closing(Queue(Database.of_server(postgres.url))) as queue:
        for stored in queue.jobs():
            queue.job = stored.name
            queue.finish()
