from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from dropout_decay import ExpandingPrefixSampler, InputError

STAGES = st.lists(st.tuples(st.integers(1, 10**12), st.integers(1, 4)), min_size=1, max_size=4)


def sampler(**options):
    return ExpandingPrefixSampler(**{"prefix_sizes": [5, 20], "stage_steps": 3, "batch_size": 4} | options)


@given(STAGES, st.integers(1, 3), st.integers(1, 3), st.integers(0, 20))
def test_each_step_stays_in_its_prefix_whatever_the_ranks_and_the_start(stages, accumulation, n_ranks, start):
    sizes, lengths = zip(*stages, strict=True)
    options = {"prefix_sizes": sizes, "stage_steps": lengths, "accumulation_steps": accumulation}
    whole, per_step = list(sampler(**options, batch_size=2 * n_ranks)), 2 * n_ranks * accumulation
    limits = [size for size, length in stages for _ in range(length * per_step)]
    assert all(0 <= index < limit for index, limit in zip(whole, limits, strict=True))
    for rank in range(n_ranks):
        own = sampler(**options, batch_size=2, num_replicas=n_ranks, rank=rank)
        own.seek(start)
        expected = whole[start * per_step + rank :: n_ranks]
        assert (list(own), len(own)) == (expected, len(expected))


def test_draws_are_uniform_and_depend_on_the_seed():
    drawn = list(sampler(stage_steps=1000))
    for size, counts in ((5, Counter(drawn[:4000])), (20, Counter(drawn[4000:]))):
        assert all(abs(counts[index] - 4000 / size) < 4 * (4000 / size) ** 0.5 for index in range(size))
    assert list(sampler(seed=1)) == list(sampler(seed=1)) != list(sampler(seed=2))


def test_workers_that_fetch_ahead_do_not_upset_a_resume():
    own = sampler()
    expected, loader = list(own), DataLoader(range(20), 4, sampler=own, num_workers=1, prefetch_factor=4)
    batches = [batch for _, batch in zip(range(2), loader, strict=False)]
    own.seek(2)
    assert [index for batch in [*batches, *loader] for index in batch.tolist()] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix_sizes": []}, "prefix_sizes is empty"),
        ({"prefix_sizes": [0, 5]}, "prefix_sizes must be"),
        ({"stage_steps": [1, 2, 3]}, "2 stages, but stage_steps lists 3"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"rank": 1}, "num_replicas must be"),
        ({"rank": 2, "num_replicas": 2}, "below num_replicas"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        sampler(**options)
