import json
from operator import itemgetter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dropout_decay import DropoutScheduler, InputError, Protocol, load_formula
from dropout_decay.schedules.families import make_family
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.schedules.training.plan import ExtrapolationWarning
from tests.support import SMALL

CAPS = Protocol().stream_token_caps
REFERENCE = {"stage_steps": 1000, "unique_tokens": CAPS, "tokens_per_step": 2048, "params": 17_301_504}
PUBLISHED_RATES = [0.301, 0.254, 0.177, 0.087, 0.020]
WITH_LAST_STAGE = PUBLISHED.replace(coefficients=PUBLISHED.coefficients | {"last_stage": -0.1})
WITH_DIFFICULTY = PUBLISHED.replace(coefficients=PUBLISHED.coefficients | {"difficulty": 0.1})
SIZES = {"unique_tokens": [10, 20], "tokens_per_step": 8}


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout())


def followed(schedule, n_steps, **options):
    model = small()
    scheduler, rates = DropoutScheduler(model, schedule, **options), []
    for _ in range(n_steps):
        rates.append(model[1].p)
        scheduler.step()
    return rates


def test_rates_worked_by_hand():
    assert followed([0.3, 0.1], 6, stage_steps=2) == [0.3, 0.3, 0.1, 0.1, 0.1, 0.1]
    assert followed(np.array([0.5, 0, 0.25]), 5, stage_steps=np.array([1, 2, 1])) == [0.5, 0, 0, 0.25, 0.25]
    ramped = followed(Schedule("ramp", (0.2, 0.1), ramp=1), 8, stage_steps=[4, 2])
    assert ramped == pytest.approx([0.05, 0.15, 0.25, 0.35, 0.05, 0.15, 0.1, 0.1])


SHARES = st.floats(0, 1)


@given(
    st.builds(
        Schedule,
        st.just("any"),
        st.tuples(st.floats(0, 0.33), st.floats(0, 0.33)),
        st.floats(-1, 1),
        st.tuples(SHARES, SHARES, st.floats(0.1, 1)),
        st.none() | st.floats(1e-4, 1),
        SHARES,
        SHARES,
        st.none() | st.tuples(SHARES, SHARES),
    )
)
def test_every_knob_has_the_value_that_our_own_trainer_gives_it(schedule):
    model = nn.ModuleDict({f"{site}_dropout": nn.Dropout() for site in ("embedding", "attention", "residual")})
    optimizer = torch.optim.AdamW([nn.Parameter(torch.ones(1))], lr=SMALL.lr, weight_decay=SMALL.weight_decay)
    scheduler = DropoutScheduler(model, schedule, SMALL.stage_steps, optimizer=optimizer)
    for stage in range(2):
        with np.errstate(over="ignore"):
            knobs = SimpleNamespace(**SMALL.knob_values(schedule, stage))
        for step in range(SMALL.stage_steps):
            group = optimizer.param_groups[0]
            assert [module.p for module in model.values()] == knobs.dropout[:, step].tolist()
            assert (group["lr"], group["weight_decay"]) == (knobs.lr[step], knobs.weight_decay[step])
            optimizer.step()
            scheduler.step()


def test_parameter_groups_keep_their_proportions_and_exemptions():
    model = small()
    groups = [{"params": [model[0].weight]}, {"params": [model[0].bias], "lr": 0.5, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1.0)
    DropoutScheduler(model, Schedule("s", (0.1,), lr=0.2, weight_decay=(0.3,)), 1, optimizer=optimizer)
    assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == [(0.2, 0.3), (0.1, 0)]


def test_whatever_else_writes_to_the_optimizer_its_step_uses_the_latest_schedulers_values():
    model, used = small(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    optimizer.register_step_pre_hook(lambda of, *_: used.append(itemgetter("lr", "weight_decay")(of.param_groups[0])))
    halving, saved = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), optimizer.state_dict()
    for lr in (0.1, 0.2):
        scheduler = DropoutScheduler(model, Schedule("s", (0.1,), lr=lr, weight_decay=(0.3,)), 9, optimizer=optimizer)
    optimizer.step(), scheduler.step(), halving.step()
    optimizer.step(), scheduler.step(), optimizer.load_state_dict(saved)
    optimizer.step(), scheduler.remove()
    optimizer.step()
    assert used == [(0.2, 0.3)] * 3 + [(1.0, 0.01)]


def test_with_an_optimizer_calls_between_its_steps_do_not_count():
    model = small()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler, rates = DropoutScheduler(model, [0.3, 0.2, 0.1], 1, optimizer=optimizer), []
    for batch in range(1, 7):
        rates.append(model[1].p)
        if batch % 3 == 0:
            optimizer.step()
        scheduler.step()
    assert rates == [0.3] * 3 + [0.2] * 3


@pytest.mark.filterwarnings("error")
def test_every_form_of_a_formula_gives_the_published_rates(tmp_path):
    frozen = load_formula("published")
    frozen.save(tmp_path / "formula.json")
    for source in ("published", PUBLISHED, frozen, tmp_path, str(tmp_path / "formula.json")):
        assert followed(source, 5000, **REFERENCE)[::1000] == pytest.approx(PUBLISHED_RATES, abs=5e-4)


def test_a_formula_says_when_it_is_out_of_range():
    with pytest.warns(ExtrapolationWarning, match="params is 17,301,504, fitted on") as caught:
        rates = followed("default", 5000, **REFERENCE)[::1000]
    assert caught[0].filename == __file__
    assert rates == pytest.approx(load_formula("default").formula.rates(Protocol(model="8x8x384").stages))


def test_a_formula_keeps_its_ramp():
    rates = np.reshape(followed(PUBLISHED.replace(ramp=1), 5000, **REFERENCE), (5, 1000))
    assert rates.mean(1) == pytest.approx(PUBLISHED_RATES, abs=5e-4)
    assert rates[0, 0] < 0.001 < 0.5 < rates[0, -1]


def test_a_formula_reads_uneven_stages_the_last_stage_and_the_difficulty():
    formula = PUBLISHED.replace(coefficients=WITH_LAST_STAGE.coefficients | WITH_DIFFICULTY.coefficients)
    scheduler = DropoutScheduler(small(), formula, [20, 50], difficulty=3.0, **SIZES)
    assert list(scheduler.schedule.dropout) == formula.rates(
        [Stage(20, 10, 160, 1, 2, 3.0), Stage(20, 20, 560, 2, 2, 3.0)]
    )


def test_families_take_their_values():
    assert followed(make_family("static"), 2, stage_steps=[1], values={"rate": 0.2}) == [0.2, 0.2]
    decay = {"rate_1": 0.4, "share_2": 0.5}
    assert followed(make_family("anchors", monotone=True), 2, stage_steps=[1, 1], values=decay) == [0.4, 0.2]
    pressure = make_family("pressure")
    rates = followed(pressure, 5000, values=pressure.usual_values(), **REFERENCE)
    assert rates[::1000] == pytest.approx(PUBLISHED_RATES, abs=5e-4)


def test_tied_weights_count_once_and_frozen_ones_not_at_all():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Dropout(), nn.Linear(4, 4), nn.Linear(4, 10, bias=False))
    model[3].weight = model[0].weight
    assert DropoutScheduler(model, [0.1], 1).params == 60
    model[2].requires_grad_(False)
    assert DropoutScheduler(model, [0.1], 1).params == 40
    with pytest.raises(InputError, match="no parameters that train"):
        DropoutScheduler(model.requires_grad_(False), PUBLISHED, 1, **SIZES)
    with pytest.raises(InputError, match="lazy parameters"):
        DropoutScheduler(nn.Sequential(nn.LazyLinear(2), nn.Dropout()), PUBLISHED, 1, **SIZES)


def stream(formula="published", **options):
    return DropoutScheduler(small(), formula, **REFERENCE | {"unique_tokens": CAPS[0]} | options)


@pytest.mark.parametrize(
    ("formula", "stage_steps"), [(PUBLISHED.replace(ramp=1), 30), (WITH_LAST_STAGE, [30] * 5)], ids=["open", "closed"]
)
def test_a_stream_that_grows_as_planned_gets_the_planned_rates(formula, stage_steps):
    sizes = {"stage_steps": stage_steps, "tokens_per_step": 100_000}
    scheduler, rates = stream(formula, **sizes), []
    for cap in CAPS:
        scheduler.report(cap)
        for _ in range(30):
            rates.append(scheduler.controlled["1"])
            scheduler.step()
    assert rates == followed(formula, 150, **REFERENCE | sizes)


def test_a_stream_that_stalls_gets_more_dropout_and_one_warning():
    scheduler, rates = stream(), []
    with pytest.warns(ExtrapolationWarning, match="sampled_tokens / unique_tokens") as caught:
        for step in range(0, 8000, 1000):
            scheduler.seek(step)
            rates.append(scheduler.rate)
    assert len(caught) == 1
    assert rates == sorted(set(rates))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(10**5, 10**7)), max_size=5))
def test_a_state_restores_a_stream_at_any_point(history):
    first, second = (stream(PUBLISHED.replace(ramp=1), stage_steps=3, tokens_per_step=10**6) for _ in range(2))
    for n_steps, size in history:
        first.report(size)
        first.seek(first.steps_taken + n_steps)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for _ in range(4):
        assert (second.controlled, second.schedule, second.stage) == (first.controlled, first.schedule, first.stage)
        first.step()
        second.step()


def test_a_state_fits_a_longer_schedule_but_not_another_one():
    first, longer = DropoutScheduler(small(), [0.3, 0.2], 2), DropoutScheduler(small(), [0.3, 0.2, 0.1], 2)
    first.seek(4)
    longer.load_state_dict(first.state_dict())
    assert longer.controlled == {"1": 0.1}
    for other in (DropoutScheduler(small(), [0.3, 0.2], 5), stream()):
        with pytest.raises(InputError, match=r"another schedule.*seek\(4\)"):
            other.load_state_dict(first.state_dict())
        assert other.steps_taken == 0
    with pytest.raises(InputError, match="not the state"):
        first.load_state_dict({"last_epoch": 3})
    with pytest.raises(InputError, match="fixed in advance"):
        first.report(100)


@pytest.mark.parametrize(
    ("schedule", "options", "message"),
    [
        ([], {}, "no rates"),
        ([0.1, 1.0], {}, "below 1"),
        ([float("nan")], {}, "below 1"),
        (0.1, {}, "not a schedule"),
        ({0: 0.3}, {}, "not a schedule"),
        (["high"], {}, "not a schedule"),
        ([0.1], {"stage_steps": 0}, "stage_steps must be a whole number"),
        ([0.1], {"stage_steps": 1.5}, "stage_steps must be a whole number"),
        ([0.1], {"stage_steps": True}, "stage_steps must be a whole number"),
        ([0.1], {"stage_steps": [1, 2]}, "stage_steps lists 2"),
        ([0.1], {"values": {"rate": 0.1}}, "Only a family"),
        ([0.1], {"unique_tokens": 10}, "Only a formula can follow a stream"),
        ([0.1], {"optimizer": "adam"}, "optimizer must be"),
        (Schedule("s", (0.1,), lr=0.1, warmup=0.1), {}, "also sets lr, warmup. Pass optimizer"),
        (Schedule("s", (0.1,), sites=(1, 2, 1)), {}, "site of 1 cannot be told"),
        ("publishd", SIZES, "shipped name"),
        ("published", {}, "Pass unique_tokens"),
        ("published", {"unique_tokens": [10]}, "Pass tokens_per_step"),
        (WITH_DIFFICULTY, SIZES, "Pass difficulty"),
        (WITH_LAST_STAGE, SIZES | {"unique_tokens": 10}, "Pass stage_steps as a list"),
        (make_family("anchors"), {"values": {"rate_1": 0.1}}, "number of stages"),
        (make_family("anchors"), {"stage_steps": [1, 1], "values": {"rate_1": 0.1}}, "rate_2"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_touched(schedule, options, message):
    model = small()
    with pytest.raises(InputError, match=message):
        DropoutScheduler(model, schedule, **{"stage_steps": 2} | options)
    assert model[1].p == 0.5
