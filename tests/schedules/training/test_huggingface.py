import pytest
from transformers import TrainerCallback, TrainingArguments

from dropout_decay import ExpandingPrefixSampler, InputError
from dropout_decay.huggingface import DropoutCallback, ExpandingPrefixTrainer
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.schedules.schedule import Schedule
from tests.schedules.training.support import MODELS, TOKENS, Masks, assert_model_drops, build, same_weights

RAMP, RATES = Schedule("ramp", (0.4, 0.1), ramp=1), [0.2, 0.6, 0.05, 0.15]


def make_trainer(name, folder, callbacks, prefix_sizes=(4, 64), **arguments):
    defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 1e-2}
    quiet = {"logging_steps": 1, "save_steps": 1, "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    return ExpandingPrefixTrainer(
        model=build(name),
        args=TrainingArguments(folder, **defaults | quiet | arguments),
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in TOKENS],
        callbacks=callbacks,
        prefix_sizes=prefix_sizes,
        stage_steps=2,
    )


def logged(trainer):
    return [line["dropout"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.parametrize("name", MODELS[1:])
def test_the_measured_share_follows_the_schedule_and_a_resume_matches(name, tmp_path):
    unbroken, masks, drawn = make_trainer(name, tmp_path, [DropoutCallback(RAMP, 2)]), Masks(), []
    unbroken.model.register_forward_hook(lambda *_: drawn.append(masks.take()))
    with masks:
        unbroken.train()
    for batch, rate in zip(drawn, [rate for rate in RATES for _ in range(2)], strict=True):
        assert_model_drops(name, batch, rate)
    resumed = make_trainer(name, tmp_path / "resumed", [DropoutCallback(RAMP, 2)])
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert logged(resumed) == logged(unbroken) == pytest.approx(RATES)
    assert same_weights(resumed.model, unbroken.model)


def test_loggers_that_come_first_see_the_rate_and_extra_steps_stay_on_the_last_stage(tmp_path):
    rates, batches = [], []

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            rates.append(logs.get("dropout"))

    trainer = make_trainer("gpt2-sdpa", tmp_path, [Logger(), DropoutCallback(RAMP, 2)], max_steps=6, data_seed=5)
    trainer.model.transformer.wte.register_forward_pre_hook(lambda _, given: batches.extend(given[0].tolist()))
    trainer.train()
    assert rates == pytest.approx([*RATES, 0.1, 0.1, None])
    assert batches == TOKENS[list(ExpandingPrefixSampler([4, 64], stage_steps=[2, 4], batch_size=8, seed=5))].tolist()


@pytest.mark.parametrize("restore", [False, True])
def test_a_reported_size_survives_a_resume(tmp_path, restore):
    def train(folder, checkpoint=None):
        callback = DropoutCallback(PUBLISHED, 2, unique_tokens=100, tokens_per_step=192)

        class Reporter(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 1:
                    callback.report(400)

        trainer = make_trainer(
            "llama-sdpa", folder, [callback, Reporter()], restore_callback_states_from_checkpoint=restore
        )
        trainer.train(checkpoint)
        return logged(trainer)

    rates = train(tmp_path)
    assert rates[1] < rates[0]
    assert train(tmp_path / "resumed", str(tmp_path / "checkpoint-1")) == rates


def test_mistakes_are_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="count examples, not tokens"):
        make_trainer("gpt2-sdpa", tmp_path, [], prefix_sizes=[4, 65])
    with pytest.raises(InputError, match="Did you mean 'exclude'"):
        DropoutCallback([0.1], 2, excludes="*")


def test_a_callback_whose_stages_contradict_the_prefixes_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"have \[100, 100\] steps, but the prefixes' have \[2, 2\]"):
        make_trainer("gpt2-sdpa", tmp_path, [DropoutCallback(RAMP, 100)]).train()
