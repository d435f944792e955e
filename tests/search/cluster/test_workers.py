"""Jobs and workers in processes of their own, and what happens to them."""

import json
import random
import shutil
import signal
import time
from urllib.request import urlopen

import pytest

from dropout_decay import InputError, run, status, worker
from tests.search.cluster.support import busy, free_port, outcome, process_of, runs_finished, trials, wait_until

ONE_RUN = ["--dropout-rates", 0.1, "--seeds", 1, "--device", "cpu", "--output-dir", "out", "--cache-dir", "cache"]


def assert_same(folder, expected):
    assert outcome(folder) == outcome(expected)
    assert trials(f"sqlite:///{folder}/study.db") == trials(f"sqlite:///{expected}/study.db")


def moments(undisturbed, how_many, seed):
    """Numbers of finished runs, all within the searches."""
    return sorted(random.Random(seed).sample(range(runs_finished(status(undisturbed)) // 2), how_many))


def test_four_workers_killed_at_random_with_the_dashboard_open_change_no_bit(start, longer, undisturbed, tmp_path):
    job, out, port, killed = start(*longer, "--workers", 4), tmp_path / "out", free_port(), []
    wait_until((out / "study.db").exists)
    dashboard = start("dashboard", out, "--port", port)
    for moment in moments(undisturbed, 2, seed=0):
        found = job.when(out, lambda found, least=moment: runs_finished(found) >= least and busy(found, killed))
        process_of(victim := random.Random(moment).choice(busy(found, killed))).kill()
        killed.append(victim.name)
    wait_until(lambda: "The dashboard is at" in dashboard.output())
    while job.poll() is None:
        with urlopen(f"http://127.0.0.1:{port}/api/studies") as answer:
            assert "study_summaries" in json.load(answer)
        time.sleep(0.5)
    job.finish()
    assert_same(out, undisturbed)
    assert [(of.subject, of.cause) for of in status(out).failures] == [(f"worker {name}", "died") for name in killed]
    assert len(list(out.glob("logs/*"))) == 4


def test_one_worker_and_its_job_killed_at_random_change_no_bit(start, longer, undisturbed, tmp_path):
    command, out = [*longer, "--workers", 1, "--heartbeat-seconds", 100_000], tmp_path / "out"
    job, killed = start(*command), []
    for moment, kills_the_job in zip(moments(undisturbed, 2, seed=1), (False, True), strict=True):
        found = job.when(out, lambda found, least=moment: runs_finished(found) >= least and busy(found, killed))
        killed.append(found.workers[0].name)
        process = process_of(found.workers[0])
        (job if kills_the_job else process).kill()
    wait_until(lambda: not process.is_running() or process.status() == "zombie")
    start(*command).finish()
    assert_same(out, undisturbed)


def test_a_worker_with_only_a_copy_of_the_join_file_outlasts_its_job_and_a_silence(start, workspace, tiny, tmp_path):
    corpus, out = shutil.copy(workspace / "first.txt", tmp_path), tmp_path / "out"
    command = ["run", tiny, *ONE_RUN, "--corpus", corpus, "--stage-steps", 400, "--workers", 0, "--json"]
    job = start(*command, "--heartbeat-seconds", 1)
    wait_until((out / "join.json").exists)
    sleeper = start("worker", shutil.copy(out / "join.json", tmp_path), "--cache-dir", "own")
    job.when(out, busy)
    job.terminate()
    job.finish(143)
    wait_until(lambda: "Waiting up to 600 s for the job" in sleeper.output())

    shutil.rmtree(tmp_path / "own", ignore_errors=True)
    job = start(*command, "--heartbeat-seconds", 1)
    wait_until(lambda: list(tmp_path.glob("own/stages/*/losses/*/*.json")))
    sleeper.send_signal(signal.SIGSTOP)
    assert job.when(out, lambda found: found.failures).failures[0].cause == "was silent for 5 s"
    other = start("worker", out)
    wait_until(lambda: list(tmp_path.glob("cache/stages/*/losses/*/*.json")))
    sleeper.send_signal(signal.SIGCONT)
    assert '"stages_trained": 3,' in job.finish()
    assert "The job has finished. This worker trained 1 runs." in other.finish()
    assert "The job has finished. This worker trained 0 runs." in sleeper.finish()
    assert runs_finished(status(out)) == 1
    assert [path.name for path in (tmp_path / "own").iterdir()] == ["stages"]
    assert worker(out).job_is_finished


def test_a_run_whose_workers_keep_dying_is_given_up_with_the_cause(start, tiny, tmp_path):
    job, out, dead = start("run", tiny, *ONE_RUN, "--stage-steps", 100_000, "--workers", 1), tmp_path / "out", []
    for _ in range(4):
        (victim,) = busy(job.when(out, lambda found: busy(found, dead)))
        process_of(victim).kill()
        dead.append(victim.name)
    assert "static_0.1 of first/1x2x32/200/100000, seed 1, failed: its worker died or fell silent 4" in job.finish(2)
    found = status(out)
    assert (found.state, [of.cause for of in found.failures[:-1]]) == ("failed", ["died"] * 4)


def test_unfit_workers_are_refused_and_a_run_that_raises_waits_for_the_same_command(start, tiny, tmp_path, monkeypatch):
    command, out = ["run", tiny, *ONE_RUN, "--workers", 0, "--precision"], tmp_path / "out"
    job, steps = start(*command, "bfloat16"), []
    with monkeypatch.context() as patch, pytest.raises(InputError, match="this worker has version 99"):
        patch.setattr("dropout_decay.search.cluster.tasks.ENGINE_VERSION", 99)
        worker(out)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"runs from cpu, .* cannot be paired .* mps"):
        patch.setattr("dropout_decay.model.devices.engine.present_devices", lambda: ["mps", "cpu"])
        worker(out, device="mps")
    with monkeypatch.context() as patch:
        patch.setattr("dropout_decay.model.gpt.stack.Stack._step", lambda stack: steps.append(1) or 1 / 0)
        patch.setattr("dropout_decay.studies.commands.worker.PATIENCE_SECONDS", 0)
        assert not worker(out).job_is_finished
    assert "seed 1, failed: ZeroDivisionError: division by zero" in job.finish(2)
    assert len(steps) == 1
    assert [of.cause.split(":")[0] for of in status(out).failures[:2]] == ["was refused"] * 2

    job = start(*command, "float32")  # no run has tied the folder to the first precision
    assert worker(out).runs_trained == 1
    job.finish()
    with pytest.raises(InputError, match="cannot be paired"):
        run(tiny, output_dir=out, workers=0, dropout_rates=[0.1], seeds=[1], precision="bfloat16")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers -1", "greater than or equal to 0"),
        ("--workers 1 --device cpu,cpu", "idle"),
        ("--device cpu,cuda:99", "not available"),
        ("--workers 0 --device cuda:1", "kind of device"),
        ("--slurm", "--slurm needs --workers"),
        ("--listen 0.0.0.0", "by which others reach"),
        ("--listen tls://127.0.0.1:80", "HOST:PORT"),
        ("--listen 127.0.0.1:99999", "Cannot listen on"),
        ("--scheduler tcp://127.0.0.1:1 --workers 2", "Leave out workers"),
        ("--scheduler tcp://127.0.0.1:1 --heartbeat-seconds 9", "Leave out heartbeat_seconds"),
        ("--scheduler pigeon://127.0.0.1:1", "Cannot use the Dask scheduler"),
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


def test_a_worker_that_is_given_no_job_says_what_it_needs(calibration, tiny, cli):
    assert "again with --workers N" in cli("worker", calibration.output_dir, status=2)
    assert "not a job's join file" in cli("worker", tiny, status=2)
    assert "join.json" in cli("worker", "postgresql://me:secret@127.0.0.1/db", status=2)
    with pytest.raises(InputError, match=r"join\.json"):
        worker(storage="postgresql://me@127.0.0.1/db")
    with pytest.raises(InputError, match=r"me:\*\*\*@127"):
        status("postgresql://me:top secret@127.0.0.1/db")
