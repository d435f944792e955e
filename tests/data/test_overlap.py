import textwrap

import numpy as np
import pytest

from dropout_decay.data import overlap
from dropout_decay.data.overlap import hash_passages, shared_passages

RESAVED = {
    "paragraphs": "\n\n".join,
    "no breaks": lambda documents: " ".join(" ".join(documents).split()),
    "wrapped": lambda documents: "\n\n".join(map(textwrap.fill, documents)),
}


@pytest.mark.parametrize("resave", RESAVED)
def test_one_shared_document_is_found(resave, prepare, save, documents, make_documents):
    calibration = prepare(save("a.parquet", documents)).passage_hashes
    others = make_documents(60, seed=1)
    assert shared_passages(calibration, prepare(save("b.txt", [RESAVED[resave](others)])).passage_hashes) == 0
    others.insert(40, documents[30])
    assert shared_passages(calibration, prepare(save("c.txt", [RESAVED[resave](others)])).passage_hashes) > 0


def test_only_the_text_in_use_counts(prepare, save, documents):
    used = prepare(save("a.txt", documents), train_tokens=1000).passage_hashes
    assert used.dtype == np.uint64
    assert shared_passages(used, hash_passages(documents[:1])) > 0
    assert shared_passages(used, hash_passages(documents[30:])) == 0


def test_short_documents_count_but_headings_and_rulers_do_not():
    short = "A document of a single sentence, which is too long to be a heading, counts as shared text."
    assert shared_passages(hash_passages([f"a\n\n{short}\n\nb"]), hash_passages([f"c\n\n{short}"])) == 1
    assert hash_passages(["External links and further reading", "-" * 300]) == []


def test_the_sample_is_bounded(monkeypatch, documents):
    every = hash_passages(documents)
    monkeypatch.setattr(overlap, "MAX_PASSAGE_HASHES", 10)
    assert hash_passages(documents) == sorted(set(every))[:10]
