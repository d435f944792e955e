"""Serving the dashboard with a picture of each trial's curves at the top of its note."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from optuna.storages import BaseStorage

from dropout_decay.search.trials.curves import TEXT_BLOCK, as_svg

_ALT = "Validation and training loss by stage"
_DRAWING = re.compile(rf"{TEXT_BLOCK}|!\[{_ALT}\]\(/curves/\d+\.svg\)\n*")


def _link_pictures(study: dict[str, Any]) -> dict[str, Any]:
    for trial in (*study["trials"], *study["best_trials"]):
        if trial["intermediate_values"]:
            # A note that a reader has saved has the link already.
            rest = _DRAWING.sub("", trial["note"]["body"])
            trial["note"]["body"] = f"![{_ALT}](/curves/{trial['trial_id']}.svg)\n\n{rest}"
    return study


def with_pictures(dashboard: WSGIApplication, storage: BaseStorage) -> WSGIApplication:
    """A picture is drawn when it is looked at, so every trial has one and the search pays nothing for it."""

    def application(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        def reply(status: str, kind: str, body: bytes) -> list[bytes]:
            start(status, [("Content-Type", kind), ("Content-Length", str(len(body))), ("Cache-Control", "no-store")])
            return [body]

        path = request["PATH_INFO"] if request["REQUEST_METHOD"] == "GET" else ""
        if picture := re.fullmatch(r"/curves/([0-9]{1,9})\.svg", path):
            try:
                trial = storage.get_trial(int(picture[1]))
            except KeyError:
                return reply("404 Not Found", "text/plain", b"There is no such trial.")
            return reply("200 OK", "image/svg+xml", as_svg(trial).encode())
        if not re.fullmatch(r"/api/studies/[0-9]+", path):
            return dashboard(request, start)
        statuses: list[str] = []

        def note_status(
            status: str, headers: Sequence[tuple[str, str]], error: Any = None
        ) -> Callable[[bytes], object]:
            statuses.append(status)
            return len

        body = b"".join(dashboard(request, note_status))
        if statuses[-1].startswith("200"):
            body = json.dumps(_link_pictures(json.loads(body))).encode()
        return reply(statuses[-1], "application/json", body)

    return application
