import pandas as pd
import pytest

from dropout_decay.base.errors import InputError
from dropout_decay.data import Corpus
from dropout_decay.data.readers import discovery
from dropout_decay.data.readers.documents import DocumentReader


def test_folders_globs_and_lists_agree(tmp_path, prepare, save, documents, expected):
    names = ["x [1]/2.csv", "x [1]/10.jsonl", "x [1]/more/1.parquet"]
    files = [save(name, documents[20 * index : 20 * index + 20]) for index, name in enumerate(names)]
    assert prepare(*files).fingerprint == expected
    assert prepare(tmp_path / "x [1]/**/*.*").fingerprint == expected

    for companion in ("README.md", ".DS_Store", "dataset_info.json", "cover.png", "__MACOSX/a.txt"):
        save(f"x [1]/{companion}.txt", ["Not a document."]).rename(tmp_path / "x [1]" / companion)
    for _ in range(2):
        corpus = prepare(tmp_path / "x [1]", cache_dir=tmp_path / "x [1]/cache")
        assert corpus.fingerprint == expected
        assert "cover.png" in corpus.notes[-1]


def test_a_link_back_to_the_folder_is_not_followed(prepare, save, documents, expected):
    folder = save("folder", documents)
    (folder / "again").symlink_to(folder)
    assert prepare(folder).fingerprint == expected


def test_sources_without_text_are_explained(tmp_path, prepare, save):
    with pytest.raises(InputError, match="Did you mean 'python-docs'"):
        prepare("python-doc")
    with pytest.raises(InputError, match=r"\*\.txt matches no file"):
        prepare(tmp_path / "*.txt")
    with pytest.raises(InputError, match="give a glob"):
        prepare(save("code/a.html", ["pass"]).parent)
    with pytest.raises(InputError, match="Unpack it"):
        prepare(save("a.tar", ["text"]))
    with pytest.raises(InputError, match="holds no text"):
        prepare(save("empty.txt", []))


@pytest.mark.parametrize(
    ("sources", "name"),
    [
        (("/a/books.jsonl.gz",), "books"),
        (("/a/novels/**/*.txt",), "novels"),
        (("a.txt", "b.txt"), "a+1"),
        (("python-docs",), "python-docs"),
        ((), "cached-data"),
    ],
)
def test_names(sources, name):
    assert Corpus(sources).name == name


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("a.txt",), "tuple"),
        ((("",),), "empty"),
        ((("python-docs", "a.txt"),), "cannot be joined"),
        ((("a.txt",), "utf-9"), "--encoding"),
        ((("a.txt",), "hex"), "--encoding"),
    ],
)
def test_bad_descriptions(arguments, cause):
    with pytest.raises(InputError, match=cause):
        Corpus(*arguments)


def test_a_script_beside_the_text_is_no_part_of_it(prepare, save, documents, expected):
    save("folder/prepare.py", ["import this"])
    assert prepare(save("folder/input.txt", documents).parent).fingerprint == expected


def test_many_small_text_files_are_a_document_each(prepare, save, documents):
    letters = [text.replace("\nNotes\n", "\n\nYours sincerely, and with every good wish,\n\n") for text in documents]
    assert prepare(save("letters", letters)).fingerprint == prepare(save("letters.jsonl", letters)).fingerprint


@pytest.mark.parametrize(("suffix", "n_files"), [("jsonl", 1), ("txt", 2), ("parquet", 1), ("csv", 400), ("csv", 20)])
def test_a_corpus_past_the_stated_size_is_sampled_evenly(
    tmp_path, monkeypatch, prepare, save, make_documents, suffix, n_files
):
    rows = [f"<{number}> {text}" for number, text in enumerate(make_documents(8000))]
    paths = []
    for index in range(n_files):
        shard = rows[index * len(rows) // n_files : (index + 1) * len(rows) // n_files]
        paths.append(path := save(f"big/{index}.{suffix}", shard))
        if suffix == "parquet":
            pd.read_parquet(path).to_parquet(path, row_group_size=20)
    total = sum(path.stat().st_size for path in paths)
    monkeypatch.setattr(discovery, "MOST_BYTES_READ_WHOLE", total // 2)
    monkeypatch.setattr(discovery, "SAMPLED_BYTES", total // 5)
    monkeypatch.setattr(discovery, "_PARTS_IN_A_SAMPLE", 64)
    reader = DocumentReader(Corpus(()))
    read = [text for part in discovery.even_sample(paths, "utf-8") for text in reader.read(part)]
    numbers = pd.Series([int(text.strip()[1:].partition(">")[0]) for text in read if text.strip() in set(rows)])
    assert len(numbers) > 0.95 * len(list(filter(str.strip, read))), "documents were cut"
    assert 0.1 * len(rows) < len(numbers) < 0.7 * len(rows)
    assert (numbers // 2000).value_counts(normalize=True).to_list() == pytest.approx([0.25] * 4, abs=0.06)
    assert "too large to read whole" in prepare(tmp_path / "big", train_tokens=1000).notes[-1]
