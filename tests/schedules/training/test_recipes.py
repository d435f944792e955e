"""A whole recipe, under the scheduler and under both trainers."""

import json

import pytest
import torch
from lightning import LightningModule
from lightning import Trainer as LightningTrainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from dropout_decay import DropoutScheduler, ExtrapolationWarning, InputError, Schedule, Stage, lightning
from dropout_decay.huggingface import DropoutCallback, ExpandingPrefixTrainer
from dropout_decay.schedules.formula.frozen import CellRecord, FrozenFormula
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.schedules.training.batches import Examples
from tests.schedules.training.support import BLOCK, TOKENS, Masks, build, loss_of, same_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|not empty|dirpath has|srun|outside the range)")
PARAMS, PER_STEP = build("llama-sdpa").num_parameters(), 8 * BLOCK
EXAMPLES = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]


def stages(examples, steps=2, params=PARAMS):
    return [
        Stage(params, size * BLOCK, number * steps * PER_STEP, number, len(examples), tokens_per_step=PER_STEP)
        for number, size in enumerate(examples, 1)
    ]


RECIPE = FrozenFormula(
    formula=Formula(
        coefficients={"capacity": 0.1, "log-epochs": 0.1, "intercept": 0.1},
        ceiling=0.6,
        knobs={
            "lr": {"coefficients": {"log-batch": 0.5, "log-tokens": -0.1, "intercept": -1.8}},
            "warmup": {"coefficients": {"intercept": -0.5}},
            "cooldown": {"coefficients": {"intercept": -0.3}},
            "weight_decay": {"coefficients": {"capacity": 0.2, "intercept": -0.5}, "ceiling": 2},
        },
    ),
    cells=[CellRecord(name="fixed", stages=stages([64, 64]), seeds=[1], n_runs=1)],
)


def planned(schedule, steps=2):
    """The rate, learning rate and weight decay of each step, in a plain loop."""
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))])
    scheduler, found = DropoutScheduler(torch.nn.Dropout(), schedule, steps, optimizer=optimizer), []
    for step in range(steps * len(schedule.dropout)):
        scheduler.seek(step)
        found.append((scheduler.rate, optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]))
    return found


def record_steps(optimizer, model, seen):
    def record(*_):
        group = optimizer.param_groups[0]
        seen.append((model.model.layers[0].self_attn.attention_dropout, group["lr"], group["weight_decay"]))

    optimizer.register_step_pre_hook(record)


def hugging_face(folder, callback, prefixes=None, dataset=EXAMPLES, model=None, resume=None, **arguments):
    quiet = {"logging_steps": 1, "save_steps": 1, "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 4}
    given = {"args": TrainingArguments(folder, **quiet | batches | arguments), "train_dataset": dataset}
    given |= {"model": model or build("llama-sdpa"), "callbacks": [callback]}
    trainer = ExpandingPrefixTrainer(**given, prefix_sizes=prefixes, stage_steps=2) if prefixes else Trainer(**given)
    record_steps(trainer.create_optimizer(), trainer.model, seen := [])
    trainer.train(resume and str(resume))
    return trainer, seen


class Module(LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net, self.seen = net or build("llama-sdpa"), []

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        record_steps(optimizer := torch.optim.AdamW(self.parameters()), self.net, self.seen)
        own = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": own, "interval": "step"}]


def under_lightning(folder, callback, prefixes=None, net=None, resume=None):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = LightningTrainer(callbacks=[saver, callback], max_steps=4, accumulate_grad_batches=2, **quiet)
    loader = DataLoader(TOKENS, 4)
    if prefixes:
        loader = lightning.ExpandingPrefixLoader(trainer, TOKENS, prefixes, stage_steps=2, batch_size=4)
    trainer.fit(module := Module(net), loader, ckpt_path=resume, weights_only=True)
    return module


@pytest.mark.parametrize("prefixes", [None, [8, 64]], ids=["fixed", "growing"])
def test_the_trainer_needs_only_the_recipe_and_resumes_exactly(tmp_path, prefixes):
    expected = planned(RECIPE.formula.schedule(stages(prefixes or [64, 64]), "expected"))
    trainer, seen = hugging_face(tmp_path, DropoutCallback(RECIPE), prefixes)
    assert seen == expected
    assert [line["learning_rate"] for line in trainer.state.log_history[:-1]] == [lr for _, lr, _ in expected]
    assert trainer.optimizer.param_groups[1]["weight_decay"] == 0  # of the norms
    loaded = AutoModelForCausalLM.from_pretrained(saved := tmp_path / "checkpoint-1")
    resumed, _ = hugging_face(tmp_path / "resumed", DropoutCallback(RECIPE), prefixes, model=loaded, resume=saved)
    assert same_weights(resumed.model, trainer.model)


@pytest.mark.parametrize("prefixes", [None, [8, 64]], ids=["fixed", "growing"])
def test_lightning_needs_only_the_recipe(tmp_path, prefixes):
    module = under_lightning(tmp_path, lightning.DropoutCallback(RECIPE), prefixes)
    assert module.seen == planned(RECIPE.formula.schedule(stages(prefixes or [64, 64]), "expected"))
    if prefixes:
        again = lightning.DropoutCallback(RECIPE)
        assert same_weights(
            under_lightning(tmp_path / "again", again, prefixes, resume=tmp_path / "step=1.ckpt"), module
        )


def test_lightning_does_not_train_a_model_in_eval_mode_unnoticed(tmp_path):
    with pytest.raises(InputError, match=r"model\.train\(\)"):
        under_lightning(tmp_path, lightning.DropoutCallback([0.1]), net=build("llama-sdpa").eval())


def test_a_checkpoint_of_the_first_release_goes_on_without_added_sites(tmp_path):
    schedule = Schedule("s", [0.3, 0.1])
    began, _ = hugging_face(tmp_path, DropoutCallback(schedule, add_sites=False))
    state = json.loads((path := tmp_path / "checkpoint-1/trainer_state.json").read_text())
    del state["stateful_callbacks"]["dropout_decay_stream"]
    path.write_text(json.dumps(state))
    with pytest.warns(UserWarning, match="goes on without"):
        resumed, _ = hugging_face(tmp_path / "resumed", DropoutCallback(schedule), resume=path.parent)
    assert same_weights(resumed.model, began.model)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(EXAMPLES)


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({"tokens_per_step": 4 * BLOCK}, {}, "tokens_per_step is 96, but a step has about 192 tokens"),
        (
            {"unique_tokens": [8, 64]},
            {"prefixes": [8, 64]},
            "unique_tokens is 8, but the first 8 examples have about 192",
        ),
        ({"unique_tokens": 10**6}, {}, "but the first 64 examples have about 1,536"),
        (
            {"tokens_per_step": 8, "unique_tokens": 999},
            {"dataset": Stream()},
            "by the first batch a step has about 192",
        ),
        ({}, {"dataset": Stream()}, "Pass tokens_per_step"),
        ({"stage_steps": [1, 1]}, {}, "cool down by step 2, but the trainer runs for 4"),
        ({"stage_steps": 2, "unique_tokens": 100}, {}, "needs the whole run in advance"),
        ({}, {"optim": "sgd"}, "are for AdamW"),
        ({"schedule": "default"}, {"dataset": EXAMPLES[:8]}, 'Use "tuned"'),
    ],
)
def test_what_contradicts_the_run_is_refused(tmp_path, options, given, message):
    with pytest.raises(InputError, match=message):
        hugging_face(tmp_path, DropoutCallback(**{"schedule": RECIPE} | options), **given)


def test_lightning_refuses_a_wrong_batch_too(tmp_path):
    with pytest.raises(InputError, match="tokens_per_step is 96, but a step has about 192"):
        under_lightning(tmp_path, lightning.DropoutCallback(RECIPE, tokens_per_step=4 * BLOCK))


def test_padding_and_overlapping_windows_are_not_counted():
    def measured(dataset):
        return Examples.of(DataLoader(dataset), 4).unique_tokens(len(dataset))

    assert measured([{"input_ids": row, "attention_mask": torch.arange(BLOCK) < 6} for row in TOKENS]) == (384, 1536)
    assert measured(TOKENS.flatten().unfold(0, BLOCK, 4)).real == TOKENS.numel()


def test_far_outside_its_sizes_the_users_peak_rate_stands_and_the_log_says_so(tmp_path, caplog):
    guessed = RECIPE.formula.schedule(stages([64, 64], params=50 * PARAMS), "guessed")
    callback = DropoutCallback(RECIPE, params=50 * PARAMS)
    with pytest.warns(ExtrapolationWarning, match="your own peak learning rate of 0.02 stands"):
        _, seen = hugging_face(tmp_path, callback, learning_rate=0.02)
    assert "your own peak learning rate of 0.02 stands" in caplog.text
    for (rate, lr, decay), (wanted_rate, wanted_lr, wanted_decay) in zip(seen, planned(guessed), strict=True):
        assert (rate, lr, lr * decay) == pytest.approx(
            (wanted_rate, wanted_lr * 0.02 / guessed.lr, wanted_lr * wanted_decay)
        )


def test_the_scheduler_follows_a_recipe_only_with_an_optimizer():
    model, sizes = build("llama-sdpa"), {"unique_tokens": [8 * BLOCK, 64 * BLOCK], "tokens_per_step": PER_STEP}
    with pytest.raises(InputError, match="Pass optimizer"):
        DropoutScheduler(model, RECIPE, 2, **sizes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    scheduler = DropoutScheduler(model, RECIPE, 2, optimizer=optimizer, **sizes)
    assert scheduler.schedule == RECIPE.formula.schedule(stages([8, 64]), "formula")
    with Masks() as masks:
        loss_of(model)
    assert len(masks.take()) == 7
    scheduler.remove()
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]) == (0.5, 0.01)
