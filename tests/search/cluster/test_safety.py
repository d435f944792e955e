"""Who can reach a job's own cluster, and whom the cluster reaches."""

import json
import os
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from distributed import Client, Security

from dropout_decay import InputError, worker
from dropout_decay.search.cluster.network import JoinFile, own_scheduler
from tests.search.cluster.support import ROOT, Command, busy, free_port, wait_until

# Python imports this as it starts, in the job and in each of its workers. It also stops what the job must not do.
AUDIT = """
import os, sys

def audit(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        with open(os.environ["SOCKET_LOG"], "a") as log:
            print(os.getpid(), arguments[1][0], file=log)
        if arguments[1][0] != "127.0.0.1":
            raise PermissionError(arguments[1])

sys.addaudithook(audit)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("safety")


@pytest.fixture(scope="module")
def processes(folder, tiny):
    """A job that is at work for as long as it is needed, and its worker."""
    (folder / "sitecustomize.py").write_text(AUDIT)
    environment = {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder}", "SOCKET_LOG": str(folder / "sockets.log")}
    flags = ["--dropout-rates", 0.1, "--seeds", 1, "--stage-steps", 100_000, "--device", "cpu", "--workers", 1]
    places = ["--output-dir", "out", "--cache-dir", "cache"]
    with Command(folder / "job.log", "run", tiny, *flags, *places, env=environment, umask=0) as job:
        job.when(folder / "out", busy)
        (child,) = psutil.Process(job.pid).children()
        yield psutil.Process(job.pid), child
        job.terminate()
        job.finish(143)
        assert not child.is_running()


def listening(process):
    return [of.laddr for of in process.net_connections("inet") if of.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)]


def test_each_process_listens_on_one_port_of_loopback_and_contacts_nothing_else(processes, folder):
    assert [[address.ip for address in listening(process)] for process in processes] == [["127.0.0.1"]] * 2
    used = set((folder / "sockets.log").read_text().splitlines())
    assert used == {f"{process.pid} 127.0.0.1" for process in processes}


@pytest.mark.parametrize("whose", [0, 1], ids=["scheduler", "worker"])
def test_a_port_says_nothing_to_http_or_without_the_jobs_certificate(processes, folder, whose):
    (address,), file = listening(processes[whose]), JoinFile.read(folder / "out/join.json")

    def answer(context, request=b""):
        with socket.create_connection(address, 30) as plain:
            try:
                with context.wrap_socket(plain) if context else plain as connection:
                    connection.sendall(request)
                    return connection.recv(100)
            except ssl.SSLError, ConnectionError:
                return b""

    def context_of(security):
        security.tls_ca_file = file.certificate  # so that it is the server that refuses
        return security.get_connection_args("client")["ssl_context"]

    anonymous = ssl.create_default_context(cadata=file.certificate)
    anonymous.check_hostname = False
    assert answer(context_of(file.security))
    assert answer(context_of(Security.temporary())) == answer(anonymous) == b""
    assert b"HTTP" not in answer(None, b"GET /health HTTP/1.1\r\n\r\n")


def test_a_client_or_a_worker_without_the_jobs_credentials_is_refused(processes, folder, tmp_path):
    file, other = JoinFile.read(folder / "out/join.json"), Security.temporary()
    with Client(f"tls://127.0.0.1:{file.port}", security=file.security, set_as_default=False) as client:
        assert len(client.nthreads()) == 1
    for protocol, security in [("tcp", None), ("tls", other)]:
        with pytest.raises(OSError):
            Client(f"{protocol}://127.0.0.1:{file.port}", security=security, timeout=1, set_as_default=False)
    file.replace(certificate=other.tls_ca_file, key=other.tls_client_key).write(tmp_path / "other.json")
    with pytest.raises(InputError, match="is not for the job at"):
        worker(tmp_path / "other.json")
    file.replace(machine="another").write(tmp_path / "elsewhere.json")
    with pytest.raises(InputError, match=r"only workers on another\. .* --listen"):
        worker(tmp_path / "elsewhere.json")


def test_the_key_is_in_one_file_which_only_its_owner_can_read(processes, folder):
    holders = [path for path in folder.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o777) for path in holders] == [("join.json", 0o600)]
    assert not any("PRIVATE KEY" in str([of.cmdline(), of.environ()]) for of in processes)


def test_credentials_serve_one_job_until_it_finishes_or_others_could_have_read_them(tmp_path):
    path = tmp_path / "join.json"

    def interrupted(job="first", listen="127.0.0.1"):
        with pytest.raises(KeyboardInterrupt), own_scheduler(path, job, listen, 60):
            raise KeyboardInterrupt
        return JoinFile.read(path)

    first = interrupted()
    assert interrupted() == first
    with socket.create_server(("127.0.0.1", first.port)):
        assert (moved := interrupted()).key == first.key and moved.port != first.port
    assert interrupted(listen=f"localhost:{(port := free_port())}").port == port
    path.chmod(0o644)
    assert len({first.key, interrupted().key, interrupted("second").key}) == 3
    with own_scheduler(path, "second", "127.0.0.1", 60):
        pass
    assert "KEY" not in path.read_text()
    path.write_text(json.dumps({"format_version": 2}))
    for use in (lambda: worker(path), interrupted):
        with pytest.raises(InputError, match=r"join\.json has format version 2"):
            use()


def test_a_job_without_workers_imports_no_dask(tiny, tmp_path):
    code = (
        f"import sys, dropout_decay as dd; dd.run_search({str(tiny)!r}, trials=1, eval_batches=1); print(*sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    imported = set(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment).split())
    assert b"torch" in imported and not imported & {b"dask", b"distributed"}


def test_a_write_to_a_dead_peer_breaks_no_other_connection():
    made = Security.temporary()
    security = JoinFile(job="run", certificate=made.tls_ca_file, key=made.tls_client_key).security
    server, client = security.get_listen_args("scheduler"), security.get_connection_args("worker")

    def connected():
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as other:
            far = other.submit(client["ssl_context"].wrap_socket, socket.create_connection(listener.getsockname()))
            return server["ssl_context"].wrap_socket(listener.accept()[0], server_side=True), far.result()

    (to_dead, dead), (to_living, living) = connected(), connected()
    dead.close()
    with to_dead, to_living, living:
        with pytest.raises(OSError):
            wait_until(lambda: not to_dead.send(b"a task"))
        to_living.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            to_living.recv(1)
