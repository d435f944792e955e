import pytest

from dropout_decay.data import Corpus
from dropout_decay.schedules.errors import InputError


def test_folders_globs_and_lists_agree(tmp_path, capsys, prepare, save, documents, expected):
    names = ["x [1]/2.csv", "x [1]/10.jsonl", "x [1]/more/1.parquet"]
    files = [save(name, documents[20 * index : 20 * index + 20]) for index, name in enumerate(names)]
    assert prepare(*files).fingerprint == expected
    assert prepare(tmp_path / "x [1]/**/*.*").fingerprint == expected

    for companion in ("README.md", ".DS_Store", "dataset_info.json", "cover.png", "__MACOSX/a.txt"):
        save(f"x [1]/{companion}.txt", ["Not a document."]).rename(tmp_path / "x [1]" / companion)
    for _ in range(2):
        assert prepare(tmp_path / "x [1]", cache_dir=tmp_path / "x [1]/cache").fingerprint == expected
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("cover.png")) == ("", 1)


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
        prepare(save("code/a.py", ["pass"]).parent)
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
