"""Real jobs in processes of their own, and a real PostgreSQL."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import optuna
import pandas as pd
import psutil

from dropout_decay import InputError, load_formula, status

ROOT = Path(__file__).parents[3]
PASSWORD = "hush@:/ 9f3a71"
_INITDB = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
HAS_POSTGRES = _INITDB is not None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return found


class Command(subprocess.Popen):
    """Its stdout and stderr go to a file, so that it never blocks on a pipe."""

    def __init__(self, log, *arguments, before=(), **options):
        self.log = Path(log)
        command = [*before, sys.executable, "-m", "dropout_decay", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
        # A shell may have told its background jobs to ignore Ctrl-C.
        options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        with self.log.open("ab") as file:
            super().__init__(command, stdout=file, stderr=file, cwd=self.log.parent, env=environment, **options)

    def output(self):
        return self.log.read_text(encoding="utf-8")

    def finish(self, expected=0, seconds=300):
        assert self.wait(seconds) == expected, self.output()
        assert "Traceback" not in self.output()
        return self.output()

    def when(self, folder, condition, seconds=180):
        """The folder's status, once it meets `condition`."""

        def look():
            assert self.poll() is None, self.output()
            with suppress(InputError):  # no folder yet
                return (found := status(folder)) and condition(found) and found

        return wait_until(look, seconds)

    def __exit__(self, *details):
        self.kill()
        self.wait()


def runs_finished(found):
    return sum(cell.runs_finished for cell in found.cells)


def busy(found, but=()):
    return [worker for worker in found.workers if worker.runs and worker.name not in but]


def process_of(worker):
    return psutil.Process(int(worker.name.rpartition(":")[2]))


def trials(storage, prefix=""):
    names = [name for name in optuna.get_all_study_names(storage) if name.startswith(prefix)]
    return {
        name.rpartition(": ")[2]: [
            (trial.state.name, trial.params, trial.values, trial.intermediate_values)
            for trial in optuna.load_study(study_name=name, storage=storage).trials
        ]
        for name in names
    }


def outcome(folder):
    """All that a job found, to the bit."""
    tables = [pd.read_parquet(folder / name).to_csv() for name in ("results.parquet", "trace.parquet")]
    return tables, load_formula(folder).formula if (folder / "formula.json").exists() else None


class Postgres:
    def __init__(self, folder, host):
        self.folder, self.host, self.port = folder, host, free_port()
        self.address = f"postgresql://researcher@{host}:{self.port}/postgres"
        self.url = self.address.replace("@", f":{quote(PASSWORD, safe='')}@")
        self.optuna_url = self.url.replace("postgresql", "postgresql+psycopg")

    def call(self, program, *arguments):
        # PostgreSQL refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        command = [Path(_INITDB).resolve().with_name(program), "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h {self.host} -p {self.port} -k {self.folder}"
        self.call("pg_ctl", "-l", self.folder / "log", "-o", options, "-w", "start")

    def crash(self):
        self.call("pg_ctl", "-m", "immediate", "-w", "stop")


@contextmanager
def running_postgres(host="127.0.0.1"):
    with tempfile.TemporaryDirectory() as name:
        server = Postgres(folder := Path(name), host)
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
        server.call("initdb", "-U", "researcher", "-A", "scram-sha-256", "-E", "UTF8", "--pwfile=password", "--no-sync")
        with (folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet scram-sha-256\n")
        server.start()
        try:
            yield server
        finally:
            with suppress(subprocess.CalledProcessError):
                server.crash()
