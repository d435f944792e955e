from itertools import islice, repeat

from hypothesis import given, settings
from hypothesis import strategies as st

from dropout_decay.data.passages import (
    MAX_PASSAGE_CHARACTERS,
    cut_at_spaces,
    drop_repeats,
    split_passages,
)

seeded = settings(derandomize=True, database=None, deadline=None)
texts = st.text("ab \t\n", max_size=80)


def passages(*documents):
    return list(split_passages(document + "\n\n" for document in documents))


@seeded
@given(texts, st.integers(1, 9))
def test_pieces_are_bounded_and_join_to_the_text(text, limit):
    pieces = cut_at_spaces(text, limit)
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= limit


@seeded
@given(texts)
def test_only_white_space_is_changed(text):
    assert "".join(passages(text)).split() == text.split()


@settings(seeded, max_examples=25)
@given(st.text("ae\u0301 \n", min_size=1, max_size=9), st.sampled_from([1, 20_000]), st.integers(1000, 70_000))
def test_passages_do_not_depend_on_how_the_text_arrives(motif, times, block):
    text = motif * times + "\n\n"
    blocks = (text[start : start + block] for start in range(0, len(text), block))
    assert list(split_passages(blocks)) == list(split_passages([text]))


def test_indentation_is_kept():
    assert passages("if a:\n    b\n\n\n    c  ") == ["if a:\n    b\n\n", "    c\n\n"]


def test_endless_text_without_breaks_streams():
    first = list(islice(split_passages(repeat("x" * 1000)), 3))
    assert len(first) == 3
    assert max(map(len, first)) < 2 * MAX_PASSAGE_CHARACTERS


def test_copies_go_and_headings_stay(documents):
    once = passages(*documents)
    twice = passages(*(copy for text in documents for copy in (text, text.replace(" ", "  "))))
    assert list(drop_repeats(twice)) == once
    assert once.count("Notes\n\n") == len(documents)


@seeded
@given(st.lists(st.integers(0, 9)), st.sampled_from([1, 40, 100]))
def test_each_document_is_kept_once(numbers, length):
    every = passages(*(str(number) * length for number in numbers))
    assert list(drop_repeats(every)) == list(dict.fromkeys(every))


def test_repeats_in_a_file_with_a_document_a_line():
    lines = [f"This is sentence number {number} of a long list." for number in range(3000)]
    assert "".join(drop_repeats(passages("\n".join(lines * 2)))).strip().split("\n") == lines
