import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay import InputError
from dropout_decay.model.knobs import stage_knobs
from dropout_decay.schedules.schedule import Schedule
from tests.support import SMALL

FOUR_STEPS = SMALL.replace(stage_steps=4, lr=1.0)


def whole_run(**knobs):
    schedule = Schedule("test", **{"dropout": (0.2, 0.8)} | knobs)
    return [
        np.concatenate(knob, -1) for knob in zip(*(stage_knobs(schedule, FOUR_STEPS, i) for i in (0, 1)), strict=True)
    ]


def test_a_plain_schedule_keeps_the_protocols_optimizer():
    dropout, lr, decay = whole_run()
    assert dropout.tolist() == [[0.2] * 4 + [0.8] * 4] * 3
    assert (lr.tolist(), decay.tolist()) == ([1.0] * 8, [0.1] * 8)


def test_values_worked_by_hand():
    dropout, lr, decay = whole_run(ramp=1, lr=8.0, warmup=0.25, cooldown=0.5, weight_decay=(0.5, 0))
    assert dropout[0] == pytest.approx([0.05, 0.15, 0.25, 0.35, 0.725, 0.775, 0.825, 0.875])
    assert lr == pytest.approx([2, 6, 8, 8, 7, 5, 3, 1])
    assert decay.tolist() == [0.5] * 4 + [0] * 4
    assert whole_run(dropout=(0.2, 0.2), sites=(3, 0, 1))[0][:, 0] == pytest.approx([0.45, 0, 0.15])


@given(st.floats(0, 0.33), st.floats(-1, 1), st.tuples(st.floats(0, 5), st.floats(0, 5), st.floats(0.1, 5)))
def test_dropout_is_the_stages_mean_whatever_the_ramp_and_sites(rate, ramp, sites):
    schedule = Schedule("test", (rate, 0), ramp, sites)
    rates = stage_knobs(schedule, SMALL, 0).dropout
    assert rates.mean() == pytest.approx(rate)
    assert 0 <= rates.min() <= rates.max() < 1
    assert Schedule("test", **schedule.definition()) == schedule


@pytest.mark.parametrize(
    "knobs",
    [
        {"ramp": 1.5},
        {"sites": (0, 0, 0)},
        {"sites": (1, 1)},
        {"sites": (9, 1, 1)},
        {"lr": 0},
        {"warmup": np.nan},
        {"weight_decay": (-1, 0)},
    ],
)
def test_impossible_knobs_are_refused(knobs):
    with pytest.raises(InputError, match="mine: "):
        Schedule("mine", (0.5, 0.1), **knobs)
