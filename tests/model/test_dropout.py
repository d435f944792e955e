from importlib.util import find_spec
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay.model.devices.checks import dropped_elements
from dropout_decay.model.gpt.kernels.plain import device_noise, host_noise
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.model.randomness import batch_starts, dropout_keys
from tests.support import BFLOAT16, FLOAT32, PORTABLE, SMALL, TRITON

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
ENGINES = [FLOAT32, BFLOAT16, PORTABLE, pytest.param(TRITON, marks=needs_triton)]


@pytest.mark.parametrize("engine", ENGINES, ids=str)
def test_each_kind_of_site_drops_the_share_asked_for(engine):
    rates = (0.0, 0.02, 0.3, 0.9)
    for dropped in dropped_elements(engine, rates, step=3, site_number=2):
        for rate, share in zip(rates, dropped.float().mean(1).tolist(), strict=True):
            assert abs(share - rate) <= 4 * (rate * (1 - rate) / dropped.shape[1]) ** 0.5


def hashed(*arguments):
    from dropout_decay.model.gpt.kernels.fused_dropout import hashed_noise

    return hashed_noise(*arguments[:-1], torch.device(TRITON.device)).cpu()


@pytest.mark.parametrize("source", [host_noise, device_noise, pytest.param(hashed, marks=needs_triton)])
def test_masks_are_independent_across_sites_steps_seeds_and_neighbours(source):
    keys = dropout_keys([1, 2], range(2)).flatten().tolist()
    masks = [source(key, site, (48, 2048), torch.device("cpu")) < -16384 for key in keys for site in (0, 1, 16)]
    signs = [(mask.double() - 0.25) / (0.25 * 0.75) ** 0.5 for mask in masks]
    limit = 4.5 / signs[0].numel() ** 0.5
    assert max(abs((a * b).mean()) for a, b in combinations(signs, 2)) < limit
    for sign in signs:
        down, across = sign.roll(1, 0), sign.roll(1, 1)
        # The last would expose a mask that is a product of a row's bit and a column's.
        for statistic in (sign, sign * down, sign * across, sign * down * across * down.roll(1, 1)):
            assert abs(statistic.mean()) < limit


def test_evaluation_does_not_depend_on_the_rate():
    stack = Stack(SMALL, [1, 1, 1], torch.arange(900) % 200, FLOAT32)
    list(stack.train(2, 900, dropout=[0.0, 0.3, 0.9], lr=1e-30, weight_decay=0))
    losses = stack.evaluate(torch.tensor([[0, 50, 99]])).tolist()
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-6)


@given(st.lists(st.integers(0, 2**32 - 1), min_size=2, max_size=4, unique=True), st.integers(0, 10**7))
def test_randomness_depends_on_seed_and_step_alone(seeds, first):
    steps, last = range(first, first + 4), range(first + 3, first + 4)
    assert len(set(dropout_keys(seeds, steps).flatten().tolist())) == 4 * len(seeds)
    assert dropout_keys(seeds, steps)[-1, -1] == dropout_keys(seeds[-1:], last).item()
    assert np.array_equal(batch_starts(seeds, steps, 5, 999)[-1, -1], batch_starts(seeds[-1:], last, 5, 999)[0, 0])


def test_batches_cover_every_position_evenly():
    counts = np.bincount(batch_starts([1], range(5000), 8, 20).flatten())
    assert len(counts) == 20
    assert np.abs(counts - 2000).max() < 4 * 2000**0.5
