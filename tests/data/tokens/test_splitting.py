import ast
import random
import re
import textwrap
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from dropout_decay.data.tokens.pieces import in_order, keyed_pieces, mixed
from dropout_decay.data.tokens.splitting import split_and_encode, tokenizer_sample_characters
from dropout_decay.data.tokens.tokenizer import Tokenizer

WORDS = ["".join(random.Random(index).choices("aeioubdgklmnrst", k=2 + index % 6)) for index in range(500)]
HAN = [chr(0x4E00 + index) for index in range(200)]


def split(documents, train_tokens=10**7, val_tokens=2000, vocab_size=300, keep_order=False):
    pieces = in_order(keyed_pieces(documents)) if keep_order else mixed(lambda: keyed_pieces(documents), 10**5)
    return split_and_encode(pieces, None, vocab_size=vocab_size, train_tokens=train_tokens, val_tokens=val_tokens)


def leak(splits):
    """The share of validation tokens in a run of 32 that is also in training, found without any hashing of ours."""
    seen = {run.tobytes() for run in sliding_window_view(splits.train, 32)}
    is_leaked = np.zeros(len(splits.val), bool)
    for start, run in enumerate(sliding_window_view(splits.val, 32)):
        is_leaked[start : start + 32] |= run.tobytes() in seen
    return is_leaked.mean()


def prose(rng, n_words):
    return " ".join(rng.choices(WORDS, k=n_words))


def texts(built):
    return built.tokenizer.decode(built.splits.train), built.tokenizer.decode(built.splits.val)


@settings(max_examples=20)
@given(st.integers(1, 6000), st.integers(1, 3000), st.sampled_from([256, 300, 400]), st.booleans())
def test_splits_do_not_depend_on_the_cap(documents, val_tokens, cap, vocab_size, keep_order):
    whole, capped = (split(documents, size, val_tokens, vocab_size, keep_order) for size in (10**7, cap))
    assert capped.tokenizer.to_json() == whole.tokenizer.to_json()
    assert len(capped.splits.val) == val_tokens
    assert np.array_equal(capped.splits.val, whole.splits.val)
    assert np.array_equal(capped.splits.train, whole.splits.train[:cap])


def test_a_kept_order_is_validation_and_then_training(documents):
    train, val = texts(split(documents, keep_order=True))
    text = "\n\n".join(documents) + "\n\n"
    assert text.startswith(val.rstrip("\ufffd"))
    assert text.endswith(train)
    assert 0 <= len(text) - len(val) - len(train) <= max(map(len, documents))


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(4, 300), st.integers(2, 40), st.booleans(), st.booleans())
def test_planted_overlaps_of_any_length_and_wrapping_do_not_leak(seed, length, copies, has_spaces, keep_order):
    rng = random.Random(seed)

    def write(n_words):
        return prose(rng, n_words) if has_spaces else "".join(rng.choices(HAN, k=n_words))

    passages = [write(length) for _ in range(240 // copies)]
    documents = []
    for _ in range(240):
        planted = rng.choice(passages)
        if width := rng.choice([None, 40, 72, rng.randint(10, 100)]):
            planted = textwrap.indent(textwrap.fill(planted, width), rng.choice(["", "> ", "  "]))
        parts = write(rng.randint(20, 80)), planted, write(rng.choice([0, 5, 40, 40, 2500]))
        documents.append(rng.choice([" ", "\n", "\n\n"]).join(parts))
    built = split(documents, 60_000, 4000, keep_order=keep_order)
    assert len(built.splits.val) == 4000
    assert len(built.splits.train) > 8000
    assert leak(built.splits) < 0.01


def mail(rng):
    bodies = [textwrap.fill(prose(rng, 80), 72) for _ in range(150)]
    return [f"Message {number}-{copy}\n{body}" for number, body in enumerate(bodies) for copy in range(3)]


def chat(rng):
    chats = [
        ["User: hello there", *(f"{('Bot', 'User')[n % 2]}: {prose(rng, 8)}" for n in range(9))] for _ in range(200)
    ]
    return ["\n".join(turns[:end]) for turns in chats for end in range(2, 11, 2)]


def forum(rng):
    posts = [prose(rng, 40) for _ in range(500)]
    parents = [posts[rng.randrange(number + 1)] for number in range(500)]
    return [
        f"{textwrap.indent(textwrap.fill(parent, 60), '> ')}\n{post}"
        for parent, post in zip(parents, posts, strict=True)
    ]


@pytest.mark.parametrize("make", [mail, chat, forum])
def test_repeating_corpora_keep_their_documents_whole_and_do_not_leak(make):
    documents = make(random.Random(0))
    built = split(documents, val_tokens=6000)
    train, val = texts(built)
    assert leak(built.splits) == 0
    assert set(train.split("\n\n")[:-1] + val.split("\n\n")[:-1]) <= set(documents)
    total = sum(map(len, built.tokenizer.encode_batch([f"{text}\n\n" for text in set(documents)])))
    assert built.set_aside_tokens == pytest.approx(total - len(built.splits.train) - 6000, abs=400)
    assert 0 < built.set_aside_tokens < total / 2


def test_a_passage_that_is_wrapped_and_quoted_anew_is_still_shared():
    rng = random.Random(0)
    bodies = [prose(rng, 60) for _ in range(150)]
    quoted = [textwrap.indent(textwrap.fill(body, 24), "> ") for body in bodies]
    train, val = (" ".join(text.replace(">", "").split()) for text in texts(split(bodies + quoted, val_tokens=5000)))
    assert sum(body in val for body in bodies) > 10
    assert not any(body in val and body in train for body in bodies)


def source_file(rng, header=""):
    functions = [f"def f_{rng.choice(WORDS)}():\n    a = '{prose(rng, 9)}'\n\n    return a\n" for _ in range(4)]
    return f"{header}import os\n\n\n" + "\n\n".join([*functions, functions[0]])


def test_each_source_file_is_kept_whole(tmp_path, prepare):
    files = [source_file(random.Random(seed)) for seed in range(60)]
    (tmp_path / "code").mkdir()
    for number, text in enumerate(files):
        (tmp_path / f"code/{number}.py").write_text(text)
    corpus = prepare(tmp_path / "code")
    kept = re.split(r"(?=import os)", corpus.tokenizer.decode(corpus.splits.train))[1:]
    assert len(kept) > 30
    assert {text.strip() for text in kept} <= {text.strip() for text in files}
    assert all(map(ast.parse, kept))


@pytest.mark.parametrize("share", [0.2, 0.5, 1])
def test_a_licence_in_many_files_bars_none_of_them_from_training(share):
    licence = f"# {prose(random.Random(0), 40)}\n"
    files = [source_file(random.Random(seed), licence * (seed < 300 * share)) for seed in range(300)]
    built = split(files, val_tokens=6000)
    train, val = texts(built)
    assert leak(built.splits) == 0
    assert licence not in val
    assert train.count(licence) > 0.7 * 300 * share


def test_no_hole_is_cut_in_a_long_document_of_a_stream(documents, make_documents):
    before, after = ("\n".join(make_documents(30, seed)) for seed in (1, 2))
    train, _ = texts(split([*documents, f"{before}\n{documents[0]}\n{after}"], keep_order=True))
    assert before[:1000] in train
    assert after[-100:] not in train


@pytest.mark.parametrize("rows", [list, lambda topic: ["\n".join(topic)]], ids=["short documents", "one long"])
def test_validation_and_every_prefix_have_the_same_mixture(prepare, save, rows):
    rng = random.Random(0)
    save("sorted/1.jsonl", rows([prose(rng, 60).upper() for _ in range(750)]))
    folder = save("sorted/2.jsonl", rows([prose(rng, 60) for _ in range(2250)])).parent

    def shares(**settings):
        corpus = prepare(folder, val_tokens=60_000, train_tokens=240_000, **settings)
        parts = [corpus.splits.val, *(corpus.splits.train[:cap] for cap in (60_000, 120_000, 240_000))]
        return [
            sum(map(str.isupper, text)) / sum(map(str.isalpha, text)) for text in map(corpus.tokenizer.decode, parts)
        ]

    assert shares() == pytest.approx([0.25] * 4, abs=0.12)
    assert shares(keep_order=True)[0] == 1


@pytest.mark.parametrize("val_tokens", [500, 3000, 6000])
def test_the_tokenizer_never_sees_validation_text(monkeypatch, val_tokens):
    # Words this long pack more into a token than the first guess allows for.
    rng, words = random.Random(0), ["antidisestablish", "counterrevolution", "ment"]
    documents = [
        f"<{number}>" + "".join(f" {rng.choice(words)} {rng.randrange(999)}" for _ in range(12))
        for number in range(900)
    ]
    samples = []
    train = Tokenizer.train
    monkeypatch.setattr(Tokenizer, "train", lambda texts, size: samples.append(texts) or train(texts, size))
    built = split(documents, val_tokens=val_tokens)
    in_validation = set(re.findall(r"<\d+>", texts(built)[1]))
    assert len(built.splits.train) > 0 < len(in_validation)
    assert not in_validation & set(re.findall(r"<\d+>", "".join(samples[-1])))


def test_reading_a_stream_stops_once_there_is_enough():
    rng, numbers = random.Random(0), count()
    endless = (f"{number} {prose(rng, 50)}" for number in numbers)
    assert len(split(endless, train_tokens=5000, keep_order=True).splits.train) == 5000
    assert next(numbers) * 250 < 1.2 * tokenizer_sample_characters(300)


def test_text_without_any_break(documents):
    text = "".join("".join(documents).split())
    built = split([text], keep_order=True)
    assert len(built.splits.val) == 2000 < len(built.splits.train)
    assert text.endswith(texts(built)[0].strip())
