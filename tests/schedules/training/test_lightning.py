import pandas as pd
import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from dropout_decay import DropoutScheduler, ExpandingPrefixSampler, InputError
from dropout_decay.lightning import DropoutCallback, ExpandingPrefixLoader
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.schedules.schedule import Schedule
from tests.schedules.training.support import TOKENS, Masks, assert_model_drops, build, loss_of, same_weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|exists and is not empty|dirpath has changed|srun)"
)
RAMP, RATES = Schedule("ramp", (0.4, 0.1), ramp=1), [0.2, 0.6, 0.05, 0.15]


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.drawn, self.indices = build("encoder"), [], []

    def training_step(self, batch):
        with Masks() as masks:
            loss = loss_of(self.net, TOKENS[batch])
        self.drawn.append(masks.take())
        self.indices += batch.tolist()
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def make_trainer(folder, callbacks, **options):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    defaults = {"max_steps": 6, "accumulate_grad_batches": 2, "logger": False, "log_every_n_steps": 1}
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(callbacks=[saver, *callbacks], **defaults | quiet | options)


def fit(folder, callbacks, checkpoint=None, **options):
    module, trainer = Module(), make_trainer(folder, callbacks, **options)
    torch.manual_seed(trainer.global_rank)
    loader = ExpandingPrefixLoader(trainer, range(64), [4, 64], stage_steps=2, batch_size=4)
    trainer.fit(module, loader, ckpt_path=checkpoint, weights_only=True)
    return module


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    return folder, fit(folder, [DropoutCallback(RAMP, 2)], logger=CSVLogger(folder, "logs", version=0))


def test_the_measured_share_the_log_and_the_prefix_follow_the_schedule(unbroken):
    (folder, module), rates = unbroken, [*RATES, 0.1, 0.1]
    for masks, rate in zip(module.drawn, [rate for rate in rates for _ in range(2)], strict=True):
        assert_model_drops("encoder", masks, rate)
    assert pd.read_csv(folder / "logs/version_0/metrics.csv").dropout.tolist() == pytest.approx(rates)
    assert module.indices == list(ExpandingPrefixSampler([4, 64], stage_steps=[2, 4], batch_size=8))


@pytest.mark.parametrize("step", range(1, 6))
def test_a_resumed_run_matches_an_unbroken_one(unbroken, tmp_path, step):
    folder, module = unbroken
    resumed = fit(tmp_path, [DropoutCallback(RAMP, 2)], folder / f"step={step}.ckpt")
    assert resumed.indices == module.indices[8 * step :]
    assert same_weights(resumed, module)


def test_a_reported_size_survives_a_resume(tmp_path):
    first, second = (DropoutCallback(PUBLISHED, 2, unique_tokens=100, tokens_per_step=192) for _ in range(2))
    module = fit(tmp_path, [first, LambdaCallback(on_train_batch_end=lambda *_: first.report(400))])
    assert same_weights(fit(tmp_path / "resumed", [second], tmp_path / "step=1.ckpt"), module)
    assert second.scheduler.stream_size == 400


def test_a_rate_read_from_the_hyperparameters_is_set():
    class FromHyperparameters(LightningModule):
        def __init__(self, dropout):
            super().__init__()
            self.save_hyperparameters()

        def forward(self, x):
            return torch.nn.functional.dropout(x, self.hparams.dropout)

    module = FromHyperparameters(0.0)
    assert DropoutScheduler(module, [0.5], 1).controlled == {"hparams.dropout": 0.5}
    assert module(torch.ones(99)).unique().tolist() == [0, 2]


def test_what_would_silently_leave_the_protocol_is_refused(unbroken, tmp_path):
    bare = DataLoader(range(64), 4, sampler=ExpandingPrefixSampler([4, 64], stage_steps=2, batch_size=4))
    with pytest.raises(InputError, match="ExpandingPrefixLoader"):
        make_trainer(tmp_path, [DropoutCallback(RAMP, 2)]).fit(Module(), bare)
    with pytest.raises(InputError, match="accumulate_grad_batches=2"):
        fit(tmp_path, [DropoutCallback(RAMP, 2)], unbroken[0] / "step=1.ckpt", accumulate_grad_batches=1)


def test_a_callback_whose_stages_contradict_the_prefixes_is_refused(tmp_path):
    with pytest.raises(InputError, match="Give both the same stage_steps"):
        fit(tmp_path, [DropoutCallback(RAMP, 100)])
