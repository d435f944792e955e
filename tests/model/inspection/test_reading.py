"""Tokens, samples and attention, against the trainer that made the weights."""

import math
import unicodedata
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dropout_decay import InputError
from dropout_decay.inspecting import inspect_attention, inspect_sample, inspect_tokens
from dropout_decay.model.gpt import passes
from dropout_decay.model.inspection.reader import Reader
from dropout_decay.model.inspection.sampling import sample
from dropout_decay.model.inspection.settings import Sampling
from dropout_decay.model.inspection.text import as_trained, describe
from dropout_decay.model.inspection.tokens import score_tokens
from dropout_decay.model.kept import load_model


@pytest.fixture(scope="module")
def reader(pair):
    return Reader(load_model(pair.paths[0]))


def first_tokens(pair, count):
    return pair.tokenizer.decode(pair.stack.tokens[:count])


def trainers_logits(stack):
    """Of each member, on the corpus's first block."""
    inputs = stack.tokens[: stack.protocol.block_size].long().expand(len(stack.seeds), -1)
    return 15 * torch.tanh(passes.predict(stack.kernels, stack.working, inputs) / 15)


def test_the_losses_are_the_trainers(pair):
    report = inspect_tokens(first_tokens(pair, 17), pair.paths)
    trained = pair.stack.evaluate(torch.zeros(1, 8, dtype=torch.int64))
    assert [run.mean_loss for run in report.runs] == pytest.approx(trained.tolist(), abs=1e-5)
    assert report.runs[0].mean_loss < 0.8 * math.log(400)
    run, later_bytes = report.runs[0], len(first_tokens(pair, 17)) - len(first_tokens(pair, 1))
    assert run.bits_per_byte == pytest.approx(16 * run.mean_loss / math.log(2) / later_bytes)
    assert [token.id for token in run.tokens] == pair.stack.tokens[:17].tolist()
    assert math.isnan(run.tokens[0].loss) and not report.notes


@pytest.mark.parametrize("length", [1, 2, 7, 16])
def test_the_attention_shown_is_causal_sums_to_one_and_yields_the_trainers_logits(pair, length):
    ids = pair.stack.tokens[:length].long()
    for member, run in enumerate(inspect_attention(first_tokens(pair, length), pair.paths).runs):
        shown = torch.from_numpy(run.weights)
        assert shown.shape == (2, 2, length, length)
        assert not shown.triu(1).any() and shown.min() >= 0
        torch.testing.assert_close(shown.sum(-1), torch.ones(2, 2, length))

        # The model again, but with no queries or keys: it takes the attention from what was shown.
        def norm(values):
            return F.rms_norm(values, [32], eps=1e-6)

        embed, qkv, out, up, down, head = (kind[:, member] for kind in pair.stack.master)
        streams = [norm(embed[0][ids])]
        for layer in range(2):
            values = (norm(streams[-1]) @ qkv[layer][:, 64:]).view(length, 2, 16).transpose(0, 1)
            stream = streams[-1] + (shown[layer] @ values).transpose(0, 1).flatten(1) @ out[layer]
            streams.append(stream + (norm(stream) @ up[layer]).relu().square() @ down[layer])
        expected = trainers_logits(pair.stack)[member, :length]
        reading = Reader(load_model(pair.paths[member])).read([ids.tolist()])
        close = {"atol": 1e-4, "rtol": 0}
        torch.testing.assert_close(15 * torch.tanh(norm(streams[-1]) @ head[0] / 15), expected, **close)
        torch.testing.assert_close(reading.logits[0], expected, **close)
        torch.testing.assert_close(torch.cat(reading.vectors), norm(torch.stack(streams)), **close)


def test_the_summary_of_even_attention(pair, tmp_path):
    state = pair.stack.export(0)
    state["weight.qkv"].zero_()
    (run,) = inspect_attention(first_tokens(pair, 3), pair.save(tmp_path / "even.safetensors", state=state)).runs
    for head in run.heads:
        assert (head.entropy, head.distance, head.previous) == pytest.approx(((1 + math.log2(3)) / 2, 0.75, 5 / 12))


def test_attention_says_where_it_cuts_a_long_text(pair, odd):
    report = inspect_attention(pair.text[:300], [pair.paths[0], odd.folder])
    assert [run.weights.shape for run in report.runs] == [(2, 2, 16, 16), (3, 3, 9, 9)]
    assert "first 16 of" in report.notes[0] and "first 9 of" in report.notes[1]


@settings(max_examples=8)
@given(count=st.integers(17, 70))
def test_each_token_of_a_long_text_is_predicted_from_over_half_a_block(pair, reader, count):
    tokens = score_tokens([reader], first_tokens(pair, count)).runs[0].tokens
    ids = [token.id for token in tokens]
    # By where the context starts: the losses of the 16 tokens after that.
    log_odds = reader.read([ids[start : start + 16] for start in range(len(ids) - 16)]).logits.log_softmax(-1)
    for position, token in enumerate(tokens[1:], 1):
        starts = [start for start in range(len(log_odds)) if min(position, 9) <= position - start <= 16]
        assert min(abs(token.loss + log_odds[start, position - start - 1, token.id]) for start in starts) < 1e-4


@given(text=st.text())
@example("€ 😀 e\u0301\r\n\x1b[2J\x9b\u202e\\n")
def test_tokens_spell_any_text_and_their_labels_are_safe_to_print(reader, text):
    text = as_trained(text)
    tokens = reader.tokens(text)
    assert b"".join(reader.spellings[token.id] for token in tokens) == text.encode()
    assert "".join(token.text for token in tokens) == text
    assert all(token.label and token.label.isprintable() for token in tokens)


def test_a_split_character_shows_its_bytes_and_then_itself(reader):
    labels = [token.label for token in reader.tokens("€\n\\\x1b")]
    assert labels == [r"\xe2", r"\x82", r"\xac → €", r"\n", "\\\\", r"\x1b"]
    assert [token.label for token in describe([0, 1], [b" caf\xc3", b"\xa9s"])] == [r"␣caf\xc3", r"\xa9s → é"]


def test_text_is_read_as_the_corpus_was(pair):
    texts = "é\nb", unicodedata.normalize("NFD", "é\r\nb")
    assert len({inspect_tokens(text, pair.paths[0]).runs[0].mean_loss for text in texts}) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "empty"), ("caf\udce9", "not UTF-8 at character 4"), ("a" * 200_001, "over 200,000")],
    ids=range(3),
)
@pytest.mark.parametrize("view", [inspect_tokens, inspect_attention], ids=["tokens", "attention"])
def test_unusable_text_is_refused(pair, view, text, message):
    with pytest.raises(InputError, match=message):
        view(text, pair.folder)


def test_a_seed_repeats_a_sample_whatever_stands_beside_it(pair):
    alone, beside = (inspect_sample("a", runs, length=20).runs[-1] for runs in (pair.paths[1], pair.paths))
    assert alone == beside
    assert alone.text == pair.tokenizer.decode([token.id for token in alone.tokens])
    assert inspect_sample("a", pair.paths[1], length=20, seed=2).runs[0].text != alone.text


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}, {"temperature": 1e-320}])
def test_greedy_sampling_follows_the_trainers_logits_and_goes_on_past_the_block(pair, greedy):
    (run,) = inspect_sample(first_tokens(pair, 16), pair.paths[0], length=20, **greedy).runs
    probability, best = trainers_logits(pair.stack)[0, -1].softmax(-1).max(-1)
    assert (run.tokens[0].id, run.tokens[0].probability) == (best, pytest.approx(float(probability), abs=1e-5))
    assert [token.id for token in run.tokens] == [token.likeliest[0].id for token in run.tokens]


def test_draws_follow_the_tempered_odds_of_the_top_k(pair, reader):
    options = (Sampling(length=1, temperature=0.5, top_k=3, seed=seed) for seed in range(400))
    drawn = [sample([reader], first_tokens(pair, 3), sampling).runs[0].tokens[0] for sampling in options]
    counts, odds = Counter(token.id for token in drawn), np.array([of.probability for of in drawn[0].likeliest]) ** 2
    assert set(counts) <= {of.id for of in drawn[0].likeliest}
    assert [counts[of.id] / 400 for of in drawn[0].likeliest] == pytest.approx(odds / odds.sum(), abs=0.06)


def test_outputs_that_the_tokenizer_lacks_are_never_drawn(odd):
    report = inspect_sample("", odd.folder, length=60, temperature=5)
    assert max(token.id for token in report.runs[0].tokens) < odd.tokenizer.vocab_size == 270
    assert "no prompt" in report.notes[0]
