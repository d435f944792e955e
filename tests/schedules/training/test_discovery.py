from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional

from dropout_decay import DropoutScheduler, InputError
from dropout_decay.schedules.schedule import Schedule
from tests.schedules.training.support import Masks, assert_drops, build


class Keeps(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)


class FlashAttention(Keeps):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=self.dropout if self.training else 0)


class ReadsConfig(Keeps):
    def forward(self, x):
        config = self.config
        return functional.dropout(x, config.dropout)


class ReadsNestedItem(Keeps):
    def forward(self, x):
        return functional.dropout(x, self.settings.block["resid_pdrop"])


class ReadsAnotherSetting(Keeps):
    def forward(self, x, **options):
        return nn.functional.dropout(x * self.config.scale, self.dropout), dict(dropout=self.dropout, **options)


class HomeMadeDropout(nn.Module):
    p = 0.1

    def forward(self, x):
        return functional.dropout(x, self.p)


@dataclass(frozen=True, slots=True)
class FrozenConfig:
    dropout: float = 0.1


class TupleConfig(NamedTuple):
    dropout: float = 0.1


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (nn.Dropout(), "p"),
        (nn.Sequential(nn.Dropout1d()), "0"),
        (nn.LSTM(32, 32, num_layers=2), "dropout"),
        (FlashAttention(dropout=0), "dropout"),
        (nn.Sequential(HomeMadeDropout()), "0"),
        (ReadsConfig(config=SimpleNamespace(dropout=0.0, attention_dropout=0.1)), "config.dropout"),
        (ReadsConfig(config=FrozenConfig()), "config.dropout"),
        (ReadsAnotherSetting(config=SimpleNamespace(dropout=0.1, scale=2), dropout=0.1), "dropout"),
        (ReadsNestedItem(settings=SimpleNamespace(block={"resid_pdrop": 0})), "settings.block.resid_pdrop"),
    ],
)
def test_a_rate_is_found_wherever_it_is_kept(model, name):
    torch.manual_seed(0)
    assert DropoutScheduler(model, [0.7], 1).controlled == {name: 0.7}
    with Masks() as masks:
        model(torch.randn(16, 32, 32))
    assert_drops(masks.take(), 0.7)


def test_other_numbers_are_left_alone():
    others = {
        "dropout": True, "token_dropout": 0.1, "use_dropout": 0, "dropout_seed": 0, "dropout_steps": 0, "p": 0.5,
        "layerdrop": 0.1, "drop_path_rate": 0.1, "drop_prob": 0.1, "max_dropout": 0.5, "dropout_decay": 0.9,
        "mlp_dropout": None, "head_dropout": 3, "eps": 1e-5, "config": SimpleNamespace(dropout=0.1),
    }  # fmt: skip
    model = Keeps(attn_drop=0.1, hidden_dropout_prob=0, **others)
    assert DropoutScheduler(model, [0.7], 1).controlled == {"attn_drop": 0.7, "hidden_dropout_prob": 0.7}
    assert {name: getattr(model, name) for name in others} == others
    assert model.config.dropout == 0.1


def test_patterns_choose_rates_or_whole_modules_through_wrappers():
    model = build("encoder")
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    scheduler = DropoutScheduler(wrapped, [0.4], 1, include="encoder.layers.1", exclude=["*.dropout?"])
    assert list(scheduler.controlled) == ["encoder.layers.1.self_attn.dropout", "encoder.layers.1.dropout"]
    first, second = model.encoder.layers
    assert (first.self_attn.dropout, second.dropout1.p, second.self_attn.dropout) == (0.1, 0.1, 0.4)


def test_sites_are_told_from_names_or_by_the_user():
    attention = FlashAttention(dropout=0.0, out=nn.Dropout(), drop=nn.Dropout())
    model = Keeps(embed=nn.Embedding(2, 2), drop=nn.Dropout(), mix=attention, post_attention_dropout=nn.Dropout())
    assert DropoutScheduler(model, [0.1], 1).sites["mix.drop"] is None
    scheduler = DropoutScheduler(model, Schedule("s", (0.2,), sites=(0, 2, 1)), 1, sites={"mix.drop": "attention"})
    expected = {"drop": 0, "mix.dropout": 0.4, "mix.out": 0.2, "mix.drop": 0.4, "post_attention_dropout": 0.2}
    assert scheduler.controlled == expected


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(2, 2), {}, "Linear has no dropout"),
        ("gpt2", {}, "must be a torch.nn.Module"),
        (Keeps(dropout=0.1), {"include": ["dropout", "attn"]}, "'attn' matches no dropout"),
        (Keeps(dropout=0.1), {"exclude": "attn"}, "'attn' matches no dropout"),
        (Keeps(dropout=0.1), {"exclude": "*"}, "leave no dropout"),
        (Keeps(dropout=0.1), {"include": []}, "leave no dropout"),
        (Keeps(dropout=0.1), {"include": [nn.Dropout]}, "A pattern is text"),
        (Keeps(dropout=0.1), {"sites": {"*": "atention"}}, "Did you mean 'attention'"),
        (ReadsConfig(config=TupleConfig()), {}, "fixes the rate of config.dropout"),
    ],
)
def test_nothing_to_control_is_an_error(model, options, message):
    with pytest.raises(InputError, match=message):
        DropoutScheduler(model, [0.1], 1, **options)
