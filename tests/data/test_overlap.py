import random
import textwrap

import pytest

from dropout_decay import OwnCell, load_formula
from dropout_decay.data import overlap
from dropout_decay.data.overlap import sample_text, shared_share
from dropout_decay.studies.claims.novelty import assess

RESAVED = {
    "paragraphs": "\n\n".join,
    "no breaks": lambda documents: " ".join(" ".join(documents).split()),
    "wrapped": lambda documents: "\n\n".join(map(textwrap.fill, documents)),
}
HAN = [chr(0x4E00 + index) for index in range(500)]


def headlines(seed, count=400):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices("abcdefghij", k=5)) for _ in range(rng.randint(3, 8))) for _ in range(count)]


def chinese(seed, count=400, length=12):
    rng = random.Random(seed)
    return ["".join(rng.choices(HAN, k=length)) for _ in range(count)]


def cell(name, documents):
    sizes = {"model": "m", "params": 1, "unique_tokens": [1], "stage_tokens": 1, "version": "1"}
    return OwnCell(lambda schedule, seed: [1.0], corpus=name, text=documents, **sizes)


def is_new(seen, other, **recorded):
    frozen = load_formula("published").replace(corpora=[cell("seen", seen).corpus_record.replace(**recorded)])
    return assess(frozen, cell("other", other)).corpus_is_new


@pytest.mark.parametrize("resave", RESAVED)
def test_one_shared_document_is_found(resave, prepare, save, documents, make_documents):
    def shared(name, others):
        return shared_share(seen, prepare(save(name, [RESAVED[resave](others)])).text_sample.passages)

    seen, others = prepare(save("a.parquet", documents)).text_sample.passages, make_documents(60, seed=1)
    assert shared("b.txt", others) == 0
    assert shared("c.txt", [*others[:40], documents[30], *others[40:]]) > 0


def test_only_the_text_in_use_counts(prepare, save, documents):
    used = prepare(save("a.txt", documents), train_tokens=1000, keep_order=True).text_sample.passages
    assert shared_share(used, sample_text(documents[:1]).passages) > 0
    assert shared_share(used, sample_text(documents[30:]).passages) == 0


def test_headings_and_rulers_are_no_passages():
    sample = sample_text(["External links and further reading", "-" * 300])
    assert sample.passages == sample.unspaced == []


@pytest.mark.parametrize("make", [headlines, chinese])
@pytest.mark.parametrize("joined", [list, lambda lines: ["\n".join(lines)]], ids=["documents", "lines"])
@pytest.mark.parametrize(("n_shared", "expected"), [(0, True), (2, True), (20, None), (100, False), (400, False)])
def test_short_documents_in_any_order(make, joined, n_shared, expected):
    other = make(0)[:n_shared] + make(1)[n_shared:]
    random.Random(0).shuffle(other)
    assert is_new(make(0), joined(other)) is expected


def test_one_passage_without_spaces_is_found_however_it_is_wrapped():
    seen, other = chinese(0, 20, 600), chinese(1, 20, 600)
    assert is_new(seen, other)
    other[3] += textwrap.fill(seen[7][123:400], 31)
    assert is_new(seen, other) is False


def test_where_it_cannot_tell_it_says_so(documents, make_documents):
    assert is_new(documents, [word for line in headlines(0) for word in line.split()]) is None
    # Version 1 recorded passages alone.
    assert is_new(documents, headlines(0), lines=None) is None
    assert is_new(documents, make_documents(60, seed=1), lines=None)


def test_samples_are_bounded_and_compared_where_both_reach(monkeypatch):
    every = sample_text(headlines(0)).lines
    monkeypatch.setattr(overlap, "MAX_HASHES", 100)
    assert sample_text(headlines(0)).lines == every[:100]
    assert shared_share(every[:100], sample_text(headlines(0)[:80]).lines) == 1
