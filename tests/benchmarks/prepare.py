"""Wall time and peak memory of `prepare`, on a small and a large corpus in each main format.

    python tests/benchmarks/prepare.py books.parquet

The source is a Parquet file with a `text` column. Its words are shuffled to make as many distinct
documents as the sizes need. Each file is deleted once it has been measured.
"""

import argparse
import csv
import gzip
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

FORMATS = ("parquet", "txt", "jsonl", "jsonl.gz", "csv")
REFERENCE_TRAIN_TOKENS = 4_000_000
REFERENCE_VAL_TOKENS = 500_000


def distinct_documents(source: Path, megabytes: float, n_words: int) -> Iterator[str]:
    """Runs of the source's words. After the first pass, each pass shuffles the words anew."""
    import numpy as np
    import pyarrow.compute
    import pyarrow.parquet

    words = pyarrow.array(" ".join(filter(None, pyarrow.parquet.read_table(source)["text"].to_pylist())).split())
    remaining, starts = megabytes * 1e6, np.arange(0, len(words), n_words)
    for seed in count():
        for document in pyarrow.compute.binary_join(pyarrow.ListArray.from_arrays(starts, words), " ").to_pylist():
            yield document
            remaining -= len(document)
            if remaining <= 0:
                return
        words = words.take(np.random.default_rng(seed).permutation(len(words)))


def write_corpus(source: Path, megabytes: float, n_words: int, target: Path) -> None:
    documents = distinct_documents(source, megabytes, n_words)
    if target.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        # One row group, since that is the hardest to stream.
        batches = iter(lambda: list(islice(documents, 10_000)), [])
        table = pyarrow.table({"text": pyarrow.chunked_array(list(map(pyarrow.array, batches)))})
        pyarrow.parquet.write_table(table, target, row_group_size=len(table))
        return
    text_mode = {"mode": "wt", "encoding": "utf-8", "newline": ""}
    is_packed = target.suffix == ".gz"
    with gzip.open(target, compresslevel=1, **text_mode) if is_packed else target.open(**text_mode) as file:
        if target.suffix == ".csv":
            writer = csv.writer(file)
            writer.writerow(["id", "text"])
            writer.writerows(enumerate(documents))
        elif target.suffix == ".txt":
            file.writelines(document + "\n\n" for document in documents)
        else:
            file.writelines(json.dumps({"text": document}) + "\n" for document in documents)


def measure(corpus: Path, cache_dir: Path, train_tokens: int, val_tokens: int, *flags: str) -> tuple[float, float, str]:
    """Seconds, peak resident megabytes and the fingerprint."""
    command = [sys.executable, "-m", "dropout_decay", "prepare", "--json", *flags]
    command += ["--corpus", str(corpus), "--cache-dir", str(cache_dir)]
    command += ["--stream-token-caps", str(train_tokens), "--val-tokens", str(val_tokens)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status != 0:
        sys.exit(f"This failed: {' '.join(command)}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak_bytes / 1e6, json.loads(printed)["fingerprint"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--megabytes", type=float, nargs=2, default=[25, 2000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--train-tokens", type=int, default=REFERENCE_TRAIN_TOKENS)
    parser.add_argument("--val-tokens", type=int, default=REFERENCE_VAL_TOKENS)
    parser.add_argument("--document-words", type=int, default=400)
    options = parser.parse_args()
    small, large = options.megabytes

    print("| format | text (MB) | tokens | order | seconds | peak memory (MB) | fingerprint |")
    print("| --- " * 7 + "|")
    for suffix in options.formats:
        for megabytes in (small, large):
            with tempfile.TemporaryDirectory() as folder:
                corpus = Path(folder, f"corpus.{suffix}")
                # A child's peak memory starts at its parent's, so the parent must stay small.
                arguments = options.source, megabytes, options.document_words, corpus
                writer = multiprocessing.Process(target=write_corpus, args=arguments)
                writer.start()
                writer.join()
                if writer.exitcode != 0:
                    sys.exit(f"Could not write {corpus}.")
                sizes = options.train_tokens, options.val_tokens
                for order, flags in {"kept": ["--keep-order"], "mixed": []}.items():
                    seconds, peak, fingerprint = measure(corpus, Path(folder, "cache"), *sizes, *flags)
                    print(
                        f"| {suffix} | {megabytes:,.0f} | {sum(sizes):,} | {order} | {seconds:.1f} "
                        f"| {peak:,.0f} | {fingerprint[:8]} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
