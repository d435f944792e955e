import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay import InputError
from dropout_decay.data.readers.labelled import Example
from dropout_decay.inspecting import inspect_probe
from dropout_decay.model.inspection.probe import pooled_vectors, score_layers
from dropout_decay.model.inspection.probe_design import design
from dropout_decay.model.inspection.reader import Reader
from dropout_decay.model.kept import load_model


@pytest.fixture(scope="module")
def phrases(pair):
    rng, words = random.Random(0), sorted(set(pair.text.replace(".", "").split()))
    return [" ".join(rng.sample(words, 4)) for _ in range(200)]


def test_a_planted_word_is_found_and_its_control_is_at_chance(pair, phrases):
    examples = [(f"{text} WXYZ", "with") if n % 2 else (text, "without") for n, text in enumerate(phrases)]
    report = inspect_probe(examples, pair.paths)
    assert (report.classes, report.chance) == ({"with": 100, "without": 100}, 0.5)
    for run in report.runs:
        assert run.found and run.layers[run.best_layer].accuracy > 0.9
        assert [layer.shuffled_accuracy for layer in run.layers] == pytest.approx([0.5] * 3, abs=0.02)
        assert "tokens alone" in run.verdict


def test_a_concept_that_only_context_shows_is_not_in_the_embedding(pair, phrases):
    # The last token is the same in all, so its vector can differ only by what comes before it.
    examples = [(f"{text} {'WXYZ' if n % 2 else 'JQVH'}.", n % 2) for n, text in enumerate(phrases)]
    (run,) = inspect_probe(examples, pair.paths[0], pooling="last").runs
    assert run.found and run.best_layer > 0 and "tokens alone" not in run.verdict
    assert run.layers[0].p_value > 0.1


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_random_labels_are_not_found_even_if_uneven_or_copied(pair, phrases, share):
    rng = random.Random(1)
    examples = [(text, rng.random() < share) for text in phrases[:80]]
    copies = [(text + ending, label) for text, label in examples for ending in ("", "", ".", " .", "!")]
    report = inspect_probe(copies, pair.paths)
    assert not any(run.found for run in report.runs)
    assert all(abs(layer.accuracy - 0.5) < 0.2 for run in report.runs for layer in run.layers)
    notes = " ".join(report.notes)
    assert "counted once: 80." in notes and "their group: 320." in notes
    assert ("uneven" in notes) == (share < 0.5)


def test_paraphrases_leak_unless_they_are_grouped(pair, phrases):
    examples = [(f"{text} {last}", n % 2, n) for n, text in enumerate(phrases[:30]) for last in "abcdef"]
    assert inspect_probe([row[:2] for row in examples], pair.paths[0]).runs[0].found
    assert not inspect_probe(examples, pair.paths[0]).runs[0].found


def test_noise_in_many_layers_is_seldom_significant():
    generator, best = torch.Generator().manual_seed(0), []
    for seed in range(40):
        plan = design([Example(f"t{n}", "ab"[n < 10]) for n in range(40)], seed)
        best.append(min(of.p_value for of in score_layers(torch.randn(6, 40, 8, generator=generator), plan)))
    assert np.mean(np.array(best) <= 0.05) <= 0.125 and 0.35 < np.mean(best) < 0.65


def test_a_rare_class_among_three_counts_as_much_as_the_others():
    plan = design([Example(f"t{n}", "a" if n < 15 else "bc"[n % 2]) for n in range(300)], 0)
    noise = torch.randn(300, 20, generator=torch.Generator().manual_seed(0))
    separate = noise + 6 * torch.eye(20)[plan.labellings[0]]
    common_only = noise + 6 * torch.eye(20)[plan.labellings[0].clamp(min=1)]
    first, second = score_layers(torch.stack([separate, common_only]), plan)
    assert first.accuracy > 0.97 and second.accuracy == pytest.approx(2 / 3, abs=0.1)
    assert first.shuffled_accuracy == pytest.approx(1 / 3, abs=0.02)


@given(
    rows=st.lists(
        st.tuples(st.text("abAB. ", min_size=1, max_size=3), st.sampled_from("xy"), st.text("gh", max_size=1))
    ),
    rng=st.randoms(use_true_random=False),
)
def test_alike_examples_share_a_fold_whatever_the_order_of_rows(rows, rng):
    examples = [Example(*row) for row in rows] + [Example(f"filler {n}", "xy"[n % 2]) for n in range(10)]
    plan, again = design(examples, 1), design(rng.sample(examples, len(examples)), 1)
    assert plan.texts == again.texts and torch.equal(plan.folds, again.folds)
    fold_of, folds = dict(zip(plan.texts, plan.folds.tolist(), strict=True)), {}
    for text, _, group in rows:
        for key in filter(None, (text.lower().replace(".", "").replace(" ", ""), group)):
            assert folds.setdefault(key, fold_of[text]) == fold_of[text]


def test_the_whole_of_a_long_example_is_pooled_whatever_its_batch(pair):
    reader, texts = Reader(load_model(pair.paths[0])), [pair.text[:400], "a", pair.text[500:700], pair.text[:20]]
    pooled = pooled_vectors(reader, texts, "mean")
    for index, text in enumerate(texts):
        embedded = torch.nn.functional.rms_norm(reader.model.weights.embed[0, 0], [32])[pair.tokenizer.encode(text)]
        torch.testing.assert_close(pooled[0, index], embedded.mean(0), atol=1e-4, rtol=0)
        torch.testing.assert_close(pooled[:, index], pooled_vectors(reader, [text], "mean")[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "No example has both"),
        ([(f"t{n}", "yes") for n in range(20)], "from 2 to 100 labels, and the examples have 1"),
        ([(f"t{n}", n) for n in range(200)], "have 200.*--label-column"),
        ([(f"t{n}", n % 2 if n else "typo") for n in range(20)], "'typo' has 1"),
        ([("same" + "!" * n, n % 2) for n in range(20)], "not copies"),
        (["text", "label"], r"zip\(frame.text"),
    ],
)
def test_examples_that_cannot_be_probed_say_why(pair, examples, message):
    with pytest.raises(InputError, match=message):
        inspect_probe(examples, pair.folder)
