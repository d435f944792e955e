import random
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay.data import Corpus
from dropout_decay.data.readers import documents as reading
from dropout_decay.data.readers.documents import DocumentReader, Part
from dropout_decay.data.tokens import pieces
from dropout_decay.data.tokens.pieces import cut, in_order, keyed_pieces, mixed

texts = st.text("ab. \t\n", max_size=80)


def contents(documents):
    return [content for _, content, _ in keyed_pieces(documents)]


@given(texts, st.integers(1, 9))
def test_parts_are_bounded_and_join_to_the_text(text, limit):
    parts = cut(text, limit)
    assert "".join(parts) == text
    assert max(map(len, parts)) <= limit


@given(texts)
def test_only_white_space_is_changed(text):
    assert "".join(contents([text])).split() == text.split()


def test_indentation_and_blank_lines_are_kept():
    assert contents(["if a:\r\n    b \n\n\n    c  "]) == ["if a:\n    b\n\n\n    c\n\n"]


@pytest.mark.parametrize("block", [97, 4096])
@pytest.mark.parametrize("words", [["ab ", "e\u0301", "c.\n"], ["x"], ["ab ", "\n", "cd \n"] + ["efg"] * 99])
def test_a_text_file_gives_the_pieces_of_its_rows_however_it_arrives(tmp_path, monkeypatch, block, words):
    monkeypatch.setattr(reading, "_BLOCK_CHARACTERS", block)
    monkeypatch.setattr(pieces, "_LONGEST_DOCUMENT", 10_000)
    text = "".join(random.Random(0).choices(words, k=30_000))
    (tmp_path / "a.md").write_text(text, encoding="utf-8")
    assert contents(DocumentReader(Corpus(())).read(Part(tmp_path / "a.md"))) == contents([text])


def test_a_long_document_comes_in_contiguous_pieces(make_documents):
    text = "\n\n".join(make_documents(100))
    parts = [piece.content for piece in in_order(keyed_pieces([text]))]
    assert "".join(parts) == text + "\n\n"
    assert max(map(len, parts)) <= pieces.PIECE_CHARACTERS


@given(st.lists(st.integers(0, 300)), st.integers(1, 5000), st.randoms())
def test_mixing_depends_on_the_set_of_documents_alone(numbers, size, rng):
    documents = [f"document {number} " * (1 + number % 7) for number in numbers]
    shuffled = rng.sample(documents, len(documents))
    once = list(mixed(lambda: keyed_pieces(documents), 10**9))
    assert list(mixed(lambda: keyed_pieces(shuffled), size)) == once
    assert sorted(piece.content for piece in once) == sorted(set(contents(documents)))


def test_one_pass_is_enough_for_what_was_asked_for(make_documents):
    documents, passes = make_documents(1000), []
    assert len(list(islice(mixed(lambda: passes.append(1) or keyed_pieces(documents), 30_000), 50))) == 50
    assert len(passes) == 1


def test_a_stream_loses_its_copies_and_keeps_its_headings(documents):
    stream = [text for document in documents for text in ("Notes", document, document)]
    expected = contents([text for document in documents for text in ("Notes", document)])
    assert [piece.content for piece in in_order(keyed_pieces(stream))] == expected
