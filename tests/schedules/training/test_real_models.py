import io

import pytest
import torch
from torch.utils.data import DataLoader

from dropout_decay import DropoutScheduler, ExpandingPrefixSampler
from dropout_decay.schedules.schedule import Schedule
from tests.schedules.training import support
from tests.schedules.training.support import MODELS, TOKENS, Masks, build, loss_of, same_weights


@pytest.mark.parametrize("name", [*MODELS, "falcon-sdpa"])
def test_the_measured_share_follows_the_schedule(name):
    model = build(name)
    scheduler = DropoutScheduler(model, [0.5, 0.0, 0.2], stage_steps=[2, 1, 1])
    with Masks() as masks:
        for rate in (0.5, 0.5, 0, 0.2, 0.2):
            loss_of(model)
            support.assert_model_drops(name, masks.take(), rate, has_added=False)
            scheduler.step()
        loss_of(model.eval())
    assert not masks.take()


@pytest.mark.parametrize("name", ["gpt2-eager", "gpt2-sdpa"])
def test_each_site_drops_its_own_share(name):
    model = build(name)
    DropoutScheduler(model, Schedule("sites", (0.3,), sites=(1, 6, 2)), stage_steps=1)
    with Masks() as masks:
        loss_of(model)
    for mask, rate in zip(masks.take(), [0.1, *[0.6, 0.2, 0.2] * 2], strict=True):
        support.assert_drops([mask], rate)


def train(name, stop=None, checkpoint=None):
    model = build(name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = Schedule("all", (0.4, 0.2, 0.1), ramp=1, lr=2e-2, cooldown=0.8, weight_decay=(0.3, 0.0, 0.1))
    scheduler = DropoutScheduler(model, schedule, stage_steps=2, optimizer=optimizer)
    sampler = ExpandingPrefixSampler([4, 16, 64], stage_steps=2, batch_size=2, accumulation_steps=2)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if checkpoint:
        saved = torch.load(io.BytesIO(checkpoint), weights_only=True)
        for key, part in parts.items():
            part.load_state_dict(saved[key])
        torch.set_rng_state(saved["random"])
        sampler.seek(scheduler.steps_taken)
    for number, batch in enumerate(DataLoader(TOKENS, 2, sampler=sampler, generator=torch.Generator()), 1):
        loss_of(model, batch).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
        if scheduler.steps_taken == stop:
            break
    file = io.BytesIO()
    torch.save({key: part.state_dict() for key, part in parts.items()} | {"random": torch.get_rng_state()}, file)
    return model, file.getvalue()


@pytest.mark.parametrize("name", MODELS)
def test_a_resumed_run_matches_an_unbroken_one(name):
    (unbroken, _), (stopped, checkpoint) = train(name), train(name, stop=3)
    assert not same_weights(stopped, unbroken)
    assert same_weights(train(name, checkpoint=checkpoint)[0], unbroken)


@pytest.mark.parametrize("name", ["gpt2-sdpa", "llama-sdpa"])
def test_a_config_that_is_read_only_at_construction_is_left_alone(name):
    model = build(name)
    before = model.config.to_dict()
    DropoutScheduler(model, [0.4], stage_steps=1)
    assert model.config.to_dict() == before
