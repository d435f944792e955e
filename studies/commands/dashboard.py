"""`dashboard`: optuna-dashboard on an output folder's studies."""

from pathlib import Path
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import optuna_dashboard

from dropout_decay.base.errors import InputError
from dropout_decay.base.progress import Progress
from dropout_decay.search.database import Database
from dropout_decay.search.runs import ledger
from dropout_decay.search.trials.pictures import with_pictures
from dropout_decay.search.trials.storage import FILE_NAME, open_storage

# The dashboard has no login and can delete studies.
LOOPBACK = "127.0.0.1"


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


def serve(folder: Path, port: int, address: str | None = None) -> None:
    if not address and (folder / ledger.FILE_NAME).is_file():
        address = ledger.Ledger(folder).folder.address
    if not (address or (folder / FILE_NAME).is_file()):
        raise InputError(f"{folder} has no {FILE_NAME}. Give the output folder of `calibrate` or `search`.")
    with open_storage(folder, Database.of_server(address) if address else None) as storage:
        application = with_pictures(optuna_dashboard.wsgi(storage.trials), storage.trials)
        try:
            server = make_server(LOOPBACK, port, application, _Server, _QuietHandler)
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot listen on port {port} ({error}). Choose another --port.") from error
        with server:
            Progress.notify(f"The dashboard is at http://{LOOPBACK}:{server.server_port}/ (Ctrl-C stops it).")
            server.serve_forever()
