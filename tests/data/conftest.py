import csv
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from dropout_decay.data import Corpus, prepare_tokens


@pytest.fixture(scope="session")
def make_documents():
    """Distinct documents of made-up words, with a recurring heading and punctuation that needs quoting."""

    def make(count, seed=0):
        rng = random.Random(seed)
        words = ["".join(rng.choices("aeéioubdgklmnrst", k=rng.randint(2, 7))) for _ in range(300)]

        def sentence():
            return " ".join(rng.choices(words, k=rng.randint(10, 16))) + rng.choice([".", ', "so".', "; ok."])

        return [f"{sentence()} {sentence()}\n{sentence()}\nNotes\n{sentence()}" for _ in range(count)]

    return make


@pytest.fixture(scope="session")
def documents(make_documents):
    return make_documents(60)


@pytest.fixture
def save(tmp_path):
    """Write rows in the format that the name's extension gives; without an extension, as a folder."""

    def write(name, rows, column="text"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        records = [{"id": index, column: row} for index, row in enumerate(rows)]
        match path.suffix.lower():
            case ".parquet":
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
            case ".arrow" | ".feather" as suffix:
                table = pyarrow.Table.from_pylist(records)
                with (pyarrow.ipc.new_stream if suffix == ".arrow" else pyarrow.ipc.new_file)(
                    path, table.schema
                ) as file:
                    file.write_table(table)
            case ".jsonl":
                path.write_text("".join(json.dumps(record) + "\n" for record in records))
            case ".json":
                path.write_text(json.dumps(records, indent=2))
            case ".csv" | ".tsv" as suffix:
                with path.open("w", newline="", encoding="utf-8") as file:
                    writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
                    writer.writerows([("id", column), *enumerate(rows)])
            case "":
                for index, row in enumerate(rows):
                    write(f"{name}/part-{index}.txt", [row])
            case _:
                path.write_text("\n\n".join(filter(None, rows)), encoding="utf-8", newline="")
        return path

    return write


@pytest.fixture
def prepare(tmp_path):
    """Tokenize a whole small corpus, unless `train_tokens` says how much."""

    def run(*sources, encoding="utf-8-sig", text_column=None, keep_order=False, tokenizer=None, **settings):
        defaults = {
            "vocab_size": 300,
            "train_tokens": 10**7,
            "val_tokens": 2000,
            "cache_dir": tmp_path / "cache",
            "allow_short_corpus": "train_tokens" not in settings,
        }
        corpus = Corpus(tuple(map(str, sources)), encoding, text_column, keep_order, tokenizer and str(tokenizer))
        return prepare_tokens(corpus, **defaults | settings)

    return run


@pytest.fixture
def expected(prepare, save, documents):
    """The fingerprint of `documents` in a clean file."""
    return prepare(save("clean.txt", documents)).fingerprint
