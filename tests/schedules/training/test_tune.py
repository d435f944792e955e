import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments, set_seed

import dropout_decay as dd
from dropout_decay.huggingface import DropoutCallback, tune
from tests.schedules.training.support import TOKENS, build

STUDY = dd.Study(search={"trials": 4, "leaders": 0}, holdout={"seeds": [1001, 1002]})
# Most of the vocabulary never occurs, which a few steps are enough to learn.
EXAMPLES = [{"input_ids": tokens, "labels": tokens} for tokens in (TOKENS[:24] % 5).tolist()]
TRAINING, VALIDATION = EXAMPLES[:16], EXAMPLES[16:]


def arguments(folder, **changes):
    given = {"max_steps": 4, "learning_rate": 1e-3, "report_to": "none", "use_cpu": True, "save_strategy": "no"}
    return TrainingArguments(folder, **given | changes)


def small():
    return build("llama-sdpa")


@pytest.fixture
def saved(tmp_path):
    build("gpt2-sdpa").save_pretrained(folder := tmp_path / "tiny-gpt2")
    return folder


def test_adapters_on_a_checkpoint_go_from_a_search_to_a_report_and_a_callback(tmp_path, saved):
    training, n_built = Dataset.from_list([of | {"text": "unused"} for of in TRAINING]), []

    def model_init():
        n_built.append(1)
        config = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(saved), config)

    def call(folder):
        return tune(model_init, training, VALIDATION, arguments(folder), study=STUDY, output_dir=tmp_path / "out")

    result = call(tmp_path / "one")
    (comparison,) = result.comparisons
    assert (comparison.control, result.stages_trained) == ("present", 8)
    assert [trial.params["lr"] for trial in result.study.trials] == [0.001, 0.0016, 0.012, 0.04]
    assert comparison.gain > 0
    assert "tiny-gpt2+adapters" in result.report.read_text(encoding="utf-8")
    assert dd.load_results(result.output_dir).comparisons.gain.tolist() == [comparison.gain]
    again = call(tmp_path / "another")
    assert (again.schedule, again.stages_trained) == (result.schedule, 0)

    # Both sides of the comparison are what the user gets from a Trainer of their own.
    for callbacks, expected in (([], comparison.control_loss), ([DropoutCallback(result)], comparison.loss)):
        losses = []
        for seed in (1001, 1002):
            args = arguments(tmp_path, seed=seed, data_seed=seed)
            set_seed(seed)
            trainer = Trainer(model_init(), args, train_dataset=training, callbacks=callbacks)
            trainer.train()
            losses.append(trainer.evaluate(VALIDATION[4:])["eval_loss"])
        assert sum(losses) / 2 == pytest.approx(expected, abs=1e-6)


@pytest.mark.filterwarnings("ignore::dropout_decay.ExtrapolationWarning")
def test_a_model_from_scratch_is_searched_on_a_growing_corpus(tmp_path):
    given = {"prefix_sizes": [4, 16], "knobs": {"warmup": 0.25}, "study": STUDY, "output_dir": tmp_path, "trials": 2}
    result = tune(small, TRAINING, VALIDATION, arguments(tmp_path), **given)
    assert (len(result.schedule.dropout), result.schedule.warmup) == (2, 0.25)
    table = dd.load_results(tmp_path).runs
    assert table[["unique_tokens", "sampled_tokens"]].drop_duplicates().to_numpy().tolist() == [[96, 384], [384, 768]]
    for training, args in [(TRAINING[::-1], arguments(tmp_path)), (TRAINING, arguments(tmp_path, max_grad_norm=9))]:
        with pytest.raises(dd.InputError, match="holds another search"):
            tune(small, training, VALIDATION, args, **given)


def test_a_worker_finds_the_same_and_the_callback_keeps_the_stages_proportions(tmp_path, saved):
    def search(name, **settings):
        return tune(
            lambda trial: AutoModelForCausalLM.from_pretrained(saved), TRAINING, VALIDATION, arguments(tmp_path),
            stage_steps=[1, 3], study=STUDY, trials=2, output_dir=tmp_path / name, **settings,
        )  # fmt: skip

    alone, shared = search("alone"), search("shared", workers=1)
    assert (shared.schedule, shared.comparisons[0].gain) == (alone.schedule, pytest.approx(alone.comparisons[0].gain))
    assert list((shared.output_dir / "logs").iterdir())
    callback = DropoutCallback(replace(shared, schedule=dd.Schedule("s", [0.3, 0.1])))
    trainer = Trainer(small(), arguments(tmp_path, max_steps=8, logging_steps=1), None, TRAINING, callbacks=[callback])
    trainer.train()
    assert [line["dropout"] for line in trainer.state.log_history[:-1]] == [0.3] * 2 + [0.1] * 6


def test_the_example_goes_from_a_text_to_a_report(tmp_path, saved, monkeypatch):
    words = Tokenizer(WordLevel({word: number for number, word in enumerate("abcde")}, "a"))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(saved)
    (tmp_path / "text.txt").write_text("a b c d e " * 231)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["tune.py", str(saved), "text.txt"])
    monkeypatch.setattr("dropout_decay.huggingface.tune", partial(tune, study=STUDY), raising=False)
    result = runpy.run_path(str(Path(__file__).parents[3] / "docs/examples/tune.py"))["result"]
    assert result.comparisons[0].gain > 0
    assert result.report.is_file()


MODEL = small()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_init": MODEL}, "a function that builds the model"),
        ({"model_init": lambda: MODEL}, "the same model twice"),
        ({"eval_dataset": TRAINING}, "would reward memorising"),
        ({"eval_dataset": VALIDATION[:1]}, "at least 2 examples"),
        ({"train_dataset": iter(TRAINING)}, "with a length and an index"),
        ({"train_dataset": [{"text": "words"}]}, "batches with input_ids"),
        ({"train_dataset": [{"input_ids": [1, 2, 3]}]}, "have no labels"),
        ({"prefix_sizes": [4, 17]}, "count examples, not tokens"),
        ({"knobs": {"lrr": 0.1}}, "Did you mean 'lr'"),
        ({"trails": 3}, "Did you mean 'trials'"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, changes, message):
    given = {"model_init": small, "train_dataset": TRAINING, "eval_dataset": VALIDATION, "args": arguments(tmp_path)}
    with pytest.raises(dd.InputError, match=message):
        tune(**given | changes, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()
