"""Optuna's studies on a PostgreSQL server, which is only ever a copy of the ledger."""

import random
import shutil
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from urllib.request import urlopen

import psutil
import pytest
import sqlalchemy

from dropout_decay import run_search
from tests.search.cluster.support import PASSWORD, free_port, outcome, runs_finished, trials, wait_until


def test_a_job_with_a_worker_outlasts_a_hang_and_a_crash_of_its_server(start, longer, undisturbed, postgres, tmp_path):
    command, out = [*longer, "--storage", postgres.url], tmp_path / "out"
    job = start(*command)
    job.when(out, lambda found: len(found.cells) == 3)
    server = psutil.Process(int((postgres.folder / "data/postmaster.pid").read_text().split()[0]))
    with ExitStack() as cleanup:
        for process in [server, *server.children()]:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                cleanup.callback(process.resume)
        time.sleep(1.5)
        job.terminate()
        job.finish(143, seconds=60)

    job = start(*command, "--workers", 1)
    before = runs_finished(job.when(out, lambda found: found.workers))
    job.when(out, lambda found: runs_finished(found) >= before)
    postgres.crash()
    try:
        job.when(out, lambda _: "Waiting up to 600 s" in job.output())
    finally:
        postgres.start()
    job.finish()
    assert trials(postgres.optuna_url, prefix="out-") == trials(f"sqlite:///{undisturbed}/study.db")
    assert outcome(out) == outcome(undisturbed)
    assert not (out / "study.db").exists()
    with (engine := sqlalchemy.create_engine(postgres.optuna_url)).connect() as database:
        assert not [name for name in sqlalchemy.inspect(database).get_table_names() if "dropout" in name]
    engine.dispose()

    dashboard = start("dashboard", out, "--port", port := free_port(), env={"PGPASSWORD": PASSWORD})
    wait_until(lambda: "The dashboard is at" in dashboard.output())
    with urlopen(f"http://127.0.0.1:{port}/api/studies") as answer:
        assert "first/1x2x48/200/20" in answer.read().decode()
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert PASSWORD[-6:].encode() not in path.read_bytes(), path


def test_a_job_moves_to_a_server_whose_connections_keep_breaking(calibration, tiny, postgres, tmp_path, monkeypatch):
    monkeypatch.setattr("dropout_decay.search.database.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    folder = shutil.copytree(calibration.output_dir, tmp_path / "moved")
    rng, broken = random.Random(0), []

    def break_some(connection, cursor, statement, *details):
        if connection.dialect.name == "postgresql" and rng.random() < 0.03:
            broken.append(statement)
            cursor.connection.close()

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", break_some)
    try:
        report = run_search(tiny, output_dir=folder, storage=postgres.url)
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", break_some)
    assert len(broken) > 20
    assert (report.studies, report.stages_trained) == (calibration.studies, 0)
    assert trials(postgres.optuna_url, prefix="moved-") == trials(f"sqlite:///{calibration.output_dir}/study.db")


@pytest.mark.parametrize("form", ["researcher:secret@{}", "researcher@{}?password=secret"])
def test_a_wrong_password_is_refused_at_once_and_not_shown(cli, tiny, postgres, tmp_path, form):
    error = cli("run", tiny, "--storage", "postgresql://" + form.format(postgres.address.split("@")[1]), status=2)
    assert "password authentication failed" in error and "secret" not in error
    assert list(tmp_path.iterdir()) == []
