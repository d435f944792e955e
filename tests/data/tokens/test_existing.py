import numpy as np
import pytest
import tokenizers

from dropout_decay.base.errors import InputError
from dropout_decay.data import load_cached_splits
from dropout_decay.data.overlap import shared_share


@pytest.fixture
def foreign(tmp_path, documents):
    """A cache made elsewhere: the two files alone, and a special token between documents."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(documents, vocab_size=300, special_tokens=["<|end|>"], show_progress=False)
    folder = tmp_path / "cache"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer-v300.json"))
    np.save(folder / "tokens-v300-uint16.npy", np.uint16(tokenizer.encode("<|end|>".join(documents)).ids))
    return folder


def load(folder, **settings):
    defaults = {"vocab_size": 300, "max_required_train_tokens": 1000, "val_tokens": 2000}
    return load_cached_splits(cache_dir=folder, **defaults | settings)


def test_the_published_smoke_test(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({f"t{index}": index for index in range(4096)}, []))
    backend.save(str(tmp_path / "tokenizer-v4096.json"))
    tokens = (np.arange(5_500_970) % 4096).astype(np.uint16)
    np.save(tmp_path / "tokens-v4096-uint16.npy", tokens)
    tokenizer, splits = load(tmp_path, vocab_size=4096, max_required_train_tokens=4_000_000, val_tokens=500_000)
    assert (tokenizer.vocab_size, len(splits.train), len(splits.val)) == (4096, 5_000_970, 500_000)
    assert np.array_equal(splits.val, tokens[-500_000:])


def test_a_foreign_cache_is_left_alone_and_wins(foreign, prepare, save, documents):
    before = {file: file.read_bytes() for file in foreign.iterdir()}
    ours = prepare(save("a.txt", documents))
    theirs = prepare()
    assert (ours.folder.parent, theirs.folder) == (foreign, foreign)
    assert before == {file: file.read_bytes() for file in before}
    assert shared_share(ours.text_sample.lines, theirs.text_sample.lines) > 0.9
    stored = np.load(foreign / "tokens-v300-uint16.npy")
    assert theirs.token_bytes[stored].sum() == len("".join(documents).encode())


def test_a_short_cache(foreign):
    available = len(load(foreign)[1].train)
    with pytest.raises(InputError, match="too short by 7 tokens"):
        load(foreign, max_required_train_tokens=available + 7)
    assert len(load(foreign, max_required_train_tokens=10**6, allow_short_corpus=True)[1].train) == available


@pytest.mark.parametrize("name", ["tokenizer-v300.json", "tokens-v300-uint16.npy"])
def test_a_damaged_foreign_file_is_refused_by_name(foreign, name):
    (foreign / name).write_bytes((foreign / name).read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{name} is cut short"):
        load(foreign)
    (foreign / name).unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        load(foreign)


def test_files_that_do_not_belong_together(foreign):
    with pytest.raises(InputError, match=r"(?s)--vocab-size.*tokens-v300-uint16"):
        load(foreign, vocab_size=4096)
    np.save(foreign / "tokens-v300-uint16.npy", np.full(5000, 300, np.uint16))
    with pytest.raises(InputError, match="holds token 300"):
        load(foreign)


def test_our_own_caches_are_found(tmp_path, prepare, save, documents):
    first = prepare(save("first.txt", documents), train_tokens=3000)
    prepare(save("other-vocabulary.txt", documents), vocab_size=280)
    found = prepare(train_tokens=3000)
    assert (found.name, found.fingerprint) == ("first", first.fingerprint)
    with pytest.raises(InputError, match="too short by 1 tokens"):
        prepare(train_tokens=3001)

    prepare(save("second.txt", documents[::-1]))
    with pytest.raises(InputError, match=r"(?s)several caches.*first-v300.*second-v300"):
        load(tmp_path / "cache")
    assert np.array_equal(load(first.folder)[1].val, first.splits.val)


def test_validation_cannot_grow_into_the_tokenizers_text(prepare, save, documents):
    folder = prepare(save("a.txt", documents)).folder
    with pytest.raises(InputError, match=r"(?s)--val-tokens.*2,000 validation tokens"):
        load(folder, val_tokens=2001)


def test_a_shorter_validation_split_lends_nothing_to_training(prepare, save, documents):
    ours = prepare(save("a.txt", documents))
    splits = load(ours.folder, val_tokens=500)[1]
    assert np.array_equal(splits.train, ours.splits.train)
    assert np.array_equal(splits.val, ours.splits.val[-500:])


def test_a_foreign_cache_says_how_much_of_its_validation_is_in_training(foreign, prepare):
    assert " 0.0% of the validation tokens" in prepare().notes[0]
    tokens = np.load(foreign / "tokens-v300-uint16.npy")
    np.save(foreign / "tokens-v300-uint16.npy", np.concatenate([tokens, tokens[:1000]]))
    assert " 50.0% of the validation tokens" in prepare().notes[0]
