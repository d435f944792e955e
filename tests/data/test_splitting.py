from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dropout_decay.data.splitting import split_and_encode, tokenizer_sample_characters
from dropout_decay.data.tokenizer import Tokenizer


def split(documents, train_tokens=10**7, val_tokens=2000, vocab_size=300):
    text = (document + "\n\n" for document in documents)
    return split_and_encode(
        text, vocab_size=vocab_size, train_tokens=train_tokens, val_tokens=val_tokens, advance=lambda _: None
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(st.integers(1, 8000), st.integers(1, 3000), st.sampled_from([256, 300, 400]))
def test_splits_are_disjoint_and_do_not_depend_on_the_cap(documents, val_tokens, cap, vocab_size):
    tokenizer, whole = split(documents, val_tokens=val_tokens, vocab_size=vocab_size)
    capped_tokenizer, capped = split(documents, cap, val_tokens, vocab_size)
    assert capped_tokenizer.to_json() == tokenizer.to_json()
    assert len(capped.val) == val_tokens
    assert np.array_equal(capped.val, whole.val)
    assert np.array_equal(capped.train, whole.train[:cap])

    text = "\n\n".join(documents) + "\n\n"
    val, train = tokenizer.decode(whole.val).rstrip("\ufffd"), tokenizer.decode(whole.train)
    assert text.startswith(val)
    assert text.endswith(train)
    assert 0 <= len(text) - len(val) - len(train) <= 1024


@pytest.mark.parametrize("val_tokens", [500, 3000, 6000])
def test_the_tokenizer_never_sees_validation_text(monkeypatch, val_tokens):
    # Text this repetitive packs more into a token than the first guess allows for.
    documents = [f"<{number}>" + " antidisestablishmentarianism" * 12 for number in range(500)]
    samples = []
    train = Tokenizer.train
    monkeypatch.setattr(Tokenizer, "train", lambda texts, size: samples.append(texts) or train(texts, size))
    tokenizer, splits = split(documents, val_tokens=val_tokens)
    last_in_validation = tokenizer.decode(splits.val).count("<") - 1
    assert len(splits.train) > 0
    assert int(samples[-1][0][1:].split(">")[0]) > last_in_validation > 0


def test_reading_stops_once_there_is_enough(documents):
    numbers = count()
    endless = (f"{number} {documents[number % 60].replace(chr(10), ' ')}" for number in numbers)
    _, splits = split(endless, train_tokens=5000)
    assert len(splits.train) == 5000
    assert next(numbers) * min(map(len, documents)) < 1.2 * tokenizer_sample_characters(300)


def test_text_without_any_break(documents):
    text = "".join("".join(documents).split())
    tokenizer, splits = split([text])
    assert len(splits.val) == 2000
    assert len(splits.train) > 2000
    assert text.endswith(tokenizer.decode(splits.train).strip())


def test_any_text_round_trips_and_its_bytes_add_up(documents):
    tokenizer = Tokenizer.train(documents, 300)

    @settings(derandomize=True, database=None, deadline=None)
    @given(st.text())
    def check(text):
        tokens = tokenizer.encode(text)
        assert tokenizer.decode(tokens) == text
        assert tokenizer.token_bytes()[tokens].sum() == len(text.encode())

    check()
