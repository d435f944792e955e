import itertools

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest

import dropout_decay as dd
from tests.support import made_up_text

TEXTS = made_up_text(0).split("\n\n")


@pytest.fixture
def fingerprint(tiny, tmp_path):
    return lambda corpus=None, **settings: dd.prepare(tiny, corpus=corpus, cache_dir=tmp_path, **settings).fingerprint


@pytest.mark.parametrize(
    "make",
    [
        list,
        iter,
        set,
        np.array,
        pyarrow.array,
        lambda texts: pd.Series([None, *texts], index=range(5, len(texts) + 6)),
        lambda texts: pd.Series([*texts, None], dtype="string"),
        lambda texts: pd.DataFrame({"id": 1, "Text": texts}),
        lambda texts: [{"text": text} for text in texts],
        lambda texts: datasets.Dataset.from_dict({"text": texts, "id": range(len(texts))}),
        lambda texts: datasets.Dataset.from_dict({"body": texts})["body"],
        lambda texts: datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset(),
    ],
)
def test_any_iterable_of_strings_gives_the_tokens_of_its_file(fingerprint, make):
    assert fingerprint(make(TEXTS)) == fingerprint()


def test_a_saved_data_set_is_read_without_the_copies_beside_it(fingerprint, tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS})).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved")["train"].map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    assert fingerprint(tmp_path / "saved") == fingerprint(tmp_path / "saved/train") == fingerprint()


def test_lists_of_paths_are_still_paths(fingerprint, workspace):
    assert fingerprint([str(workspace / "first.txt")]) == fingerprint(workspace.glob("first.*")) == fingerprint()
    with pytest.raises(dd.InputError, match="matches no file"):
        fingerprint([f"absent/shard-{number}.jsonl" for number in range(200)])


def test_an_endless_stream_needs_its_order_kept(fingerprint, monkeypatch):
    def endless():
        return itertools.chain(TEXTS, itertools.repeat("x " * 50_000))

    assert fingerprint(endless(), keep_order=True, val_tokens=500)
    monkeypatch.setattr("dropout_decay.data.readers.discovery.MOST_BYTES_READ_WHOLE", 10**6)
    with pytest.raises(dd.InputError, match="too many to mix"):
        fingerprint(endless())


@pytest.mark.parametrize(
    ("corpus", "cause"),
    [
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})), "Choose a split"),
        (pd.DataFrame({"body": ["a"]}), "It has: 'body'"),
        (pd.Series(["a", 5]), "Document 2 of the corpus: expected text"),
    ],
)
def test_what_is_not_text_is_refused(fingerprint, corpus, cause):
    with pytest.raises(dd.InputError, match=cause):
        fingerprint(corpus)


def test_a_job_on_iterables_can_be_run_again_from_its_study_file(tiny, tmp_path):
    settings = {"dropout_rates": [0, 0.9], "seeds": [5, 6], "stage_steps": 2}
    corpora = [iter(TEXTS), pd.Series(made_up_text(1).split("\n\n"))]
    first = dd.holdout("published", tiny, corpus=corpora, output_dir=tmp_path, **settings)
    again = dd.holdout("published", tmp_path / "holdout.resolved.toml", output_dir=tmp_path)
    assert len(first.cells) == 2
    assert (again.comparisons, again.stages_trained) == (first.comparisons, 0)
    assert dd.Study(corpus=TEXTS).corpus == dd.load_study(tmp_path / "holdout.resolved.toml").holdout.corpora[:1]
