import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dropout_decay.data.corpus import BUILT_IN_CORPORA, NAMED_CORPORA
from dropout_decay.data.downloads import DOWNLOADS

PINNED = DOWNLOADS["openwebtext10k"]
URL_PATH = f"/datasets/{PINNED.repository}/resolve/{PINNED.revision}/{PINNED.file}"

# huggingface_hub reads its endpoint when imported, so only a new process is sure to stay on loopback.
CLIENT = """
import dataclasses, sys, time
from dropout_decay.data import Corpus, prepare_tokens
from dropout_decay.data.downloads import DOWNLOADS
from dropout_decay.base.errors import InputError

time.sleep = lambda seconds: None
name, (size, sha256, cache_dir) = "openwebtext10k", sys.argv[1:]
DOWNLOADS[name] = dataclasses.replace(DOWNLOADS[name], size=int(size), sha256=sha256, max_rows=60)
sizes = dict(vocab_size=300, train_tokens=10**7, val_tokens=2000, allow_short_corpus=True)
try:
    print(prepare_tokens(Corpus((name,)), cache_dir=cache_dir, **sizes).fingerprint)
except InputError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = self.server.body if self.path == URL_PATH else None
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("X-Repo-Commit", PINNED.revision)
        self.send_header("ETag", '"tag"')
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD()[: self.server.cut_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(save, documents, make_documents):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.body = save("served.parquet", documents + make_documents(5, seed=1)).read_bytes()
        server.cut_at = None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(hub, tmp_path, pytestconfig):
    pins = [str(len(hub.body)), hashlib.sha256(hub.body).hexdigest()]
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "NO_PROXY": "*",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def run(cache="cache"):
        command = [sys.executable, "-c", CLIENT, *pins, str(tmp_path / cache)]
        return subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath, text=True).strip()

    return run


def go_offline(hub):
    hub.shutdown()
    hub.server_close()


def test_every_name_has_a_source():
    assert (*BUILT_IN_CORPORA, *DOWNLOADS) == NAMED_CORPORA


def test_a_whole_download_gives_its_first_rows_and_then_works_offline(hub, download, expected):
    assert download() == expected
    go_offline(hub)
    assert download(cache="another") == expected


@pytest.mark.parametrize("fault", ["cut in transit", "short file", "wrong hash", "absent"])
def test_a_bad_download_is_refused_and_a_later_one_is_used(hub, download, expected, fault):
    whole = hub.body
    hub.body, hub.cut_at, cause = {
        "cut in transit": (whole, 1000, "Cannot download"),
        "short file": (whole[:1000], None, "has 1,000 bytes instead of"),
        "wrong hash": (whole[::-1], None, "has SHA-256"),
        "absent": (None, None, "404"),
    }[fault]
    assert cause in download()
    hub.body, hub.cut_at = whole, None
    assert download() == expected


def test_a_copy_in_the_hubs_cache_that_is_not_the_pinned_one_is_left_there(hub, download, tmp_path):
    hub.body = hub.body[::-1]
    assert "has SHA-256" in download()
    (copy,) = (tmp_path / "hub").rglob("*.parquet")
    assert copy.read_bytes() == hub.body


def test_wikitext_is_pinned_to_the_file_at_its_revision():
    assert (DOWNLOADS["wikitext103"].size, DOWNLOADS["wikitext103"].sha256[:8]) == (157_088_770, "ba090ac3")


def test_offline_says_what_to_fetch_and_how_to_pass_it(hub, download):
    go_offline(hub)
    message = download()
    assert URL_PATH in message
    assert "--corpus train-00000-of-00080.parquet" in message
