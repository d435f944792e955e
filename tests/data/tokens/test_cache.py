import os
import random
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dropout_decay.base.errors import InputError
from dropout_decay.data.readers import discovery
from dropout_decay.data.tokens import cache


@pytest.fixture
def path(save, documents):
    return save("corpus.txt", documents)


@pytest.fixture
def builds(monkeypatch):
    calls = []
    real = cache.split_and_encode
    monkeypatch.setattr(cache, "split_and_encode", lambda *a, **k: calls.append(k) or real(*a, **k))
    return calls


def test_the_folder_has_the_published_layout(prepare, path):
    corpus = prepare(path, train_tokens=3000)
    names = {file.name for file in corpus.folder.iterdir()}
    assert names == {"tokenizer-v300.json", "tokens-v300-uint16.npy", "token-cache.json"}
    stored = np.load(corpus.folder / "tokens-v300-uint16.npy")
    assert isinstance(corpus.splits.train, np.memmap)
    assert np.array_equal(stored[:-2000], corpus.splits.train)
    assert np.array_equal(stored[-2000:], corpus.splits.val)


def test_results_do_not_depend_on_what_the_cache_held(prepare, path, builds):
    small, large, again = (prepare(path, train_tokens=cap) for cap in (1000, 5000, 1000))
    assert len(builds) == 2
    assert (len(small.splits.train), len(large.splits.train), len(again.splits.train)) == (1000, 5000, 1000)
    assert small.fingerprint == again.fingerprint != large.fingerprint
    assert small.identity == large.identity
    assert small.text_sample == again.text_sample
    assert prepare(path, train_tokens=1000, vocab_size=301).tokenizer.vocab_size == 301


@pytest.mark.parametrize("hashed_bytes", [discovery.HASHED_BYTES, 0])
def test_a_disguised_edit_is_noticed(monkeypatch, prepare, path, hashed_bytes):
    monkeypatch.setattr(discovery, "HASHED_BYTES", hashed_bytes)
    before, status = prepare(path).fingerprint, path.stat()
    # Some file systems keep times to the second.
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(path.read_bytes().replace(b"a", b"e"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert prepare(path).fingerprint != before


@pytest.mark.parametrize("name", ["tokenizer-v300.json", "tokens-v300-uint16.npy", "token-cache.json"])
@pytest.mark.parametrize("harm", ["cut", "emptied", "changed", "removed"])
def test_a_damaged_cache_is_rebuilt(prepare, path, builds, name, harm):
    first = prepare(path)
    fingerprint, file = first.fingerprint, first.folder / name
    data = file.read_bytes()
    file.unlink()
    if harm != "removed":
        changed = data[:-8] + bytes([data[-8] ^ 1]) + data[-7:]
        file.write_bytes({"cut": data[:-10], "emptied": b"", "changed": changed}[harm])
    assert prepare(path).fingerprint == fingerprint
    assert len(builds) == 2


def test_simultaneous_callers_build_once(prepare, path, builds):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: prepare(path).fingerprint, range(4)))) == 1
    assert len(builds) == 1


def test_a_short_corpus_says_by_how_much(prepare, path):
    available = len(prepare(path).splits.train)
    assert len(prepare(path, train_tokens=available).splits.train) == available
    with pytest.raises(InputError, match=r"corpus\.txt.* too short by 1,234 tokens"):
        prepare(path, train_tokens=available + 1234)
    with pytest.raises(InputError, match="too short by"):
        prepare(path, val_tokens=10**6)


def test_duplicates_never_straddle_the_splits(prepare, save, documents, expected):
    copies = documents + random.Random(0).choices(documents, k=200)
    assert prepare(save("copies.parquet", copies)).fingerprint == expected


def test_a_large_vocabulary_does_not_wrap(prepare, save):
    rng = random.Random(0)
    lines = [" ".join("".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(10)) for _ in range(3500)]
    corpus = prepare(save("words.txt", lines), vocab_size=70_000, val_tokens=100, keep_order=True)
    assert corpus.splits.train.max() > 65_536
    assert corpus.tokenizer.decode(corpus.splits.train).split()[-1000:] == " ".join(lines).split()[-1000:]
    assert (corpus.folder / "tokens-v70000-uint32.npy").exists()


@pytest.mark.parametrize(
    ("setting", "flag"),
    [
        ({"vocab_size": 255}, "--vocab-size"),
        ({"val_tokens": 0}, "--val-tokens"),
        ({"train_tokens": 0}, "caps"),
    ],
)
def test_bad_sizes(prepare, path, setting, flag):
    with pytest.raises(InputError, match=flag):
        prepare(path, **setting)


def test_an_unwritable_cache_folder(prepare, path):
    with pytest.raises(InputError, match="Choose another --cache-dir"):
        prepare(path, cache_dir=path / "cache")


def test_a_warm_cache_imports_little(tmp_path, prepare, save, documents, pytestconfig):
    path = save("a.parquet", documents)
    script = f"""
import sys
import dropout_decay.data.corpus, dropout_decay.data.overlap
assert not {{"numpy", "tokenizers"}} & set(sys.modules)
from dropout_decay.data import Corpus, prepare_tokens
sizes = dict(vocab_size=300, train_tokens=1000, val_tokens=2000)
print(prepare_tokens(Corpus(({str(path)!r},)), cache_dir={str(tmp_path / "cache")!r}, **sizes).fingerprint)
assert not {{"torch", "pandas", "pyarrow", "huggingface_hub", "rich", "filelock"}} & set(sys.modules)
"""
    fingerprint = prepare(path, train_tokens=1000).fingerprint
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True)
    assert printed == fingerprint + "\n"
