import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import dropout_decay as dd
from dropout_decay.data.tokens.tokenizer import Tokenizer


def byte_level(documents):
    backend = tokenizers.ByteLevelBPETokenizer(dropout=0.5)
    backend.train_from_iterator(documents, vocab_size=400, special_tokens=["<|end|>"], show_progress=False)
    return backend


def sentence_piece(documents):
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train_from_iterator(documents, vocab_size=400, show_progress=False)
    return backend


def word_piece(documents):
    backend = tokenizers.BertWordPieceTokenizer(strip_accents=False, lowercase=False)
    backend.train_from_iterator(documents, vocab_size=400, show_progress=False)
    return backend


@pytest.fixture
def own(tmp_path, documents):
    def save(make=byte_level):
        backend = make(documents)
        backend.enable_truncation(8)
        backend.enable_padding(length=64)
        (tmp_path / "model").mkdir(exist_ok=True)
        backend.save(str(tmp_path / "model/tokenizer.json"))
        return tmp_path / "model"

    return save


def test_any_text_round_trips_and_its_bytes_add_up(documents):
    tokenizer = Tokenizer.train(documents, 300)

    @given(st.text())
    def check(text):
        tokens = tokenizer.encode(text)
        assert tokenizer.decode(tokens) == text
        assert tokenizer.token_bytes()[tokens].sum() == len(text.encode())

    check()


@pytest.mark.parametrize("make", [byte_level, sentence_piece, word_piece])
def test_a_models_tokenizer_is_used_without_its_truncation_padding_or_dropout(own, make, prepare, save, documents):
    folder, path = own(make), save("a.jsonl", documents)
    corpus = prepare(path, tokenizer=folder, vocab_size=400, val_tokens=1000, keep_order=True)
    text = corpus.tokenizer.decode(corpus.splits.train)
    assert "".join(documents[-1].split()) in "".join(text.split())
    assert corpus.token_bytes[corpus.splits.train].sum() == pytest.approx(len(text.encode()), rel=0.03)
    again = prepare(
        save("b.csv", documents), tokenizer=folder / "tokenizer.json", vocab_size=400, val_tokens=1000, keep_order=True
    )
    assert np.array_equal(again.splits.train, corpus.splits.train)


def test_the_vocabulary_is_the_tokenizers_unless_it_is_stated(own, tiny, tmp_path, cli):
    folder = own()
    assert dd.prepare(tiny, tokenizer=folder).vocab_size == dd.Study(tokenizer=folder).protocol.vocab_size == 400
    (tmp_path / "study.toml").write_text('tokenizer = "model"')
    assert dd.load_study(tmp_path / "study.toml").protocol.vocab_size == 400
    assert "vocab_size = 448" in cli("run", tiny, "--tokenizer", folder, "--vocab-size", 448, "--print-toml")
    assert "has 400 tokens, more than vocab_size (300)" in cli(
        "prepare", "--study", tiny, "--tokenizer", folder, "--vocab-size", 300, status=2
    )
    assert "Cannot read the tokenizer" in cli("prepare", "--study", tiny, "--tokenizer", tmp_path, status=2)


def test_a_run_under_a_models_tokenizer_can_be_inspected(own, tiny, tmp_path):
    settings = {"dropout_rates": [0.1], "seeds": [1], "stage_steps": 2, "keep_weights": True}
    report = dd.run(tiny, tokenizer=own(word_piece), output_dir=tmp_path / "out", **settings)
    assert 0 < report.summary[0].bits_per_byte < 10
    assert dd.inspect_tokens("dans le salon", tmp_path / "out").runs[0].mean_loss > 0


def test_a_name_on_the_hub(own, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--lab--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit := "a" * 40)
    (repository / "snapshots").mkdir()
    own().rename(repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Tokenizer.load("lab/model").vocab_size == 400
    with pytest.raises(dd.InputError, match="lab/absent is no file or folder"):
        Tokenizer.load("lab/absent")
