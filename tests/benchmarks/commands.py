"""Seconds for every command and its Python form, on a small input and on one ten times as large.

A command's time includes Python's start and its imports, and a function's does not. Stages are never reused.

python tests/benchmarks/commands.py CORPUS.parquet
"""

import argparse
import contextlib
import io
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import dropout_decay as dd

NUMBERS = itertools.count()
FUNCTIONS = {
    "search": dd.run_search,
    "inspect": lambda view, *others, **flags: getattr(dd, f"inspect_{view}")(*others, **flags),
}


def seconds(call):
    began = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        call()
    return time.perf_counter() - began


def time_both(command, *arguments, trains=False, **flags):
    def given():
        number, places = next(NUMBERS), ["output", "cache"] if trains else ["cache"] if command == "prepare" else []
        return flags | {f"{place}_dir": f"{place}{number}" for place in places}

    words = [
        [f"--{name.replace('_', '-')}", *(value if isinstance(value, list) else [value])]
        for name, value in given().items()
    ]
    line = [sys.executable, "-m", "dropout_decay", *map(str, [command, *arguments, *itertools.chain(*words)])]
    function = FUNCTIONS.get(command) or getattr(dd, command)
    by_command = seconds(lambda: subprocess.run(line, check=True, capture_output=True))
    return f"{by_command:.2f} / {seconds(lambda: function(*arguments, **given())):.2f}"


def cases(corpus, text, size):
    """Each as its name, and its seconds as a command and as a function."""
    small = {"corpus": corpus, "val_tokens": 20_000, "eval_batches": 4}
    training = small | {"trains": True, "stage_steps": 4 * size}
    for kind in ("parquet", "jsonl", "csv"):
        yield (
            f"prepare {kind}",
            time_both("prepare", corpus=f"corpus.{kind}", stream_token_caps=[400_000 * size], val_tokens=20_000),
        )
    yield "schedule", time_both("schedule", "default", stream_token_caps=[1000 * n for n in range(1, 5 * size + 1)])
    yield "run", time_both("run", "quick", dropout_rates=[0.1, 0.2], seeds=[1, 2], **training)
    yield "holdout", time_both("holdout", "published", study="quick", seeds=[1, 2], **training)
    yield "search", time_both("search", "one-cell.toml", trials=4 * size, **training | {"stage_steps": 4})
    folder = f"output{next(NUMBERS) - 1}"
    yield "status", time_both("status", folder)
    yield "report", time_both("report", folder)
    yield "cache", time_both("cache", cache_dir=folder.replace("output", "cache"))
    yield "inspect tokens", time_both("inspect", "tokens", text[: 5000 * size], "kept")
    yield "inspect sample", time_both("inspect", "sample", "The", "kept", length=40 * size)
    yield "inspect attention", time_both("inspect", "attention", text[: 16 * size], "kept", out="attention.html")
    sentences = text.split(". ")[: 300 * size]
    pd.DataFrame({"text": sentences, "label": ["," in sentence for sentence in sentences]}).to_csv("examples.csv")
    yield "inspect probe", time_both("inspect", "probe", "examples.csv", "kept")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus = parser.parse_args().corpus.absolute()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        documents = pd.read_parquet(corpus)[["text"]]
        documents.to_parquet("corpus.parquet")
        documents.to_json("corpus.jsonl", orient="records", lines=True)
        documents.to_csv("corpus.csv", index=False)
        dd.run(
            "quick",
            corpus=corpus,
            dropout_rates=[0.1],
            seeds=[1],
            keep_weights=True,
            output_dir="kept",
            cache_dir="cache",
        )
        Path("one-cell.toml").write_text(dd.load_study("quick").replace(cells=()).to_toml())
        text = " ".join(documents.text[:200])
        for size in (1, 10):
            for name, figures in cases(corpus, text, size):
                print(f"{size:>2}x  {name:<18} {figures}", flush=True)
        print(f"     {'doctor':<18} {time_both('doctor')}")


if __name__ == "__main__":
    main()
