import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dropout_decay import InputError, Protocol
from dropout_decay.data.tokens.splitting import Splits
from dropout_decay.model import training
from dropout_decay.model.devices.layout import DeviceLimits, lay_out, measure_limits
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.model.run import Run
from dropout_decay.model.training import load_tokens, train_runs
from dropout_decay.schedules.schedule import Schedule
from tests.support import BFLOAT16, FLOAT32, SMALL, losses_of, random_splits

RUNS = [Run(Schedule(f"run{i}", (0.1 * i, 0.05 * i)), seed) for i, seed in enumerate((1, 2, 1, 3, 2))]


def train(runs=RUNS, splits=None, protocol=SMALL, engine=FLOAT32, **options):
    # Stacked even where the sizes are ragged, as on a GPU.
    options = {"limits": DeviceLimits(stack_size=8, runs_in_memory=8, cores=1)} | options
    stacks = train_runs(protocol, splits or random_splits(protocol), runs, engine, **options)
    losses = losses_of(stacks)
    return [losses[run] for run in runs]


def finals(losses):
    return [of_run.final for of_run in losses]


@pytest.mark.parametrize(("engine", "rounding"), [(FLOAT32, 1e-5), (BFLOAT16, 2e-3)], ids=str)
def test_losses_do_not_depend_on_stack_mates(engine, rounding):
    alone = [train([run], engine=engine)[0] for run in RUNS]
    assert finals(train(engine=engine)) == pytest.approx(finals(alone), abs=rounding)
    assert len(set(finals(alone))) == len(RUNS)


def test_the_same_job_gives_the_same_bits_on_a_cpu():
    assert repr(train()) == repr(train())


def test_lanes_change_nothing_and_leave_torch_as_it_was():
    protocol, threads = SMALL.replace(batch_size=128, stage_steps=2), torch.get_num_threads()
    wide, narrow = (DeviceLimits(stack_size=2, runs_in_memory=9, cores=cores) for cores in (2, 1))
    assert lay_out(protocol, len(RUNS), wide).n_at_once == 2
    both = (finals(train(protocol=protocol, limits=capacity)) for capacity in (wide, narrow))
    assert next(both) == pytest.approx(next(both), abs=1e-5)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("engine", [FLOAT32, BFLOAT16], ids=str)
def test_a_diverged_member_harms_no_other(engine):
    def losses(lrs):
        stack = Stack(SMALL, [1, 1, 2], load_tokens(SMALL, random_splits(), engine), engine)
        list(stack.train(6, 900, dropout=0.1, lr=lrs, weight_decay=0.1))
        return stack.evaluate(torch.tensor([[0, 20, 40]])).tolist()

    healthy, mixed = losses([1e-3] * 3), losses([1e-3, 1e30, 1e-3])
    assert math.isnan(mixed[1])
    assert mixed[::2] == healthy[::2]


def test_divergence_is_reported_as_an_infinite_loss():
    (losses,) = train(RUNS[:1], protocol=SMALL.replace(lr=1e30))
    assert losses.final == losses.claim == math.inf


def test_stage_and_trace_losses_are_recorded():
    (losses,) = train(RUNS[:1], protocol=SMALL.replace(trace_eval_batches=SMALL.eval_batches))
    assert [point.step for point in losses.trace] == [4, 8, 12]
    assert losses.trace[-1][1:] == (losses.val[-1], losses.train[-1])
    (bare,) = train(RUNS[:1], protocol=SMALL.replace(log_every=0, train_eval_batches=0))
    assert (bare.val, bare.trace) == (losses.val, ())
    assert all(map(math.isnan, bare.train))


def test_each_loss_reads_only_its_own_tokens():
    def with_zeros(part, region):
        splits = dict(vars(random_splits()))
        splits[part][region] = 0
        return train(RUNS[:1], Splits(**splits))[0]

    (plain,) = train(RUNS[:1])
    beyond_first_cap = with_zeros("train", slice(300, None))
    assert (beyond_first_cap.val[0], beyond_first_cap.train[0]) == (plain.val[0], plain.train[0])
    assert beyond_first_cap.final != plain.final
    first_half, second_half = with_zeros("val", slice(200)), with_zeros("val", slice(200, None))
    assert first_half.claim == plain.claim and first_half.val != plain.val
    assert second_half.claim != plain.claim and second_half.val == plain.val


def test_a_stack_that_runs_out_of_memory_is_split(monkeypatch):
    expected, step = finals(train()), Stack._step
    room = 2

    def step_in_little_memory(stack):
        if len(stack.seeds) > room:
            torch.empty(2**60, dtype=torch.uint8)
        step(stack)

    monkeypatch.setattr(training.Stack, "_step", step_in_little_memory)
    assert finals(train()) == pytest.approx(expected, abs=1e-5)
    room = 0
    with pytest.raises(InputError, match="ran out of memory on a single run"):
        train()


def test_a_model_too_large_for_memory_is_refused():
    with pytest.raises(InputError, match=r"needs about [\d.]+ GiB, but cpu has"):
        measure_limits(Protocol(model="400x64x16384"), FLOAT32)


@given(
    st.integers(1, 200),
    st.integers(1, 32),
    st.integers(1, 64),
    st.integers(1, 64),
    st.sampled_from([SMALL, Protocol(), Protocol(model="2x2x16")]),
    st.booleans(),
)
def test_a_layout_holds_every_run_once_within_its_capacity(n_runs, stack_size, in_memory, cores, protocol, is_slow):
    limits = DeviceLimits(stack_size=stack_size, runs_in_memory=in_memory, cores=cores)
    layout = lay_out(protocol, n_runs, limits.replace(is_slow=is_slow))
    assert layout.threads_per_stack == lay_out(protocol, n_runs, limits).threads_per_stack  # or its bits would differ
    sizes = [len(stack) for stack in layout.stacks]
    assert [run for stack in layout.stacks for run in stack] == list(range(n_runs))
    assert 1 <= min(sizes) >= max(sizes) - 1
    assert max(sizes) <= stack_size
    assert layout.n_at_once * max(sizes) <= in_memory
    assert 1 <= layout.n_at_once * layout.threads_per_stack <= cores


@given(
    st.integers(1, 3),
    st.integers(1, 12),
    st.sampled_from([1, 3, 4, 8]),
    st.sampled_from([4, 10, 16]),
    st.integers(257, 300),
)
@settings(max_examples=25)
def test_a_runs_bits_on_a_cpu_do_not_depend_on_its_stack_mates(heads, pairs, batch, block, vocab):
    sizes = {"batch_size": batch, "block_size": block, "vocab_size": vocab, "stage_steps": 3}
    protocol = SMALL.replace(model=f"1x{heads}x{2 * heads * pairs}", **sizes)
    together, alone = (train(runs, protocol=protocol, limits=None) for runs in (RUNS[:3], RUNS[1:2]))
    assert together[1] == alone[0]


def test_brief_early_evaluations_change_no_final_loss():
    runs, brief = [Run(Schedule("decay", (0.3, 0.1)), 1)], SMALL.replace(early_eval_batches=1)
    protocols = SMALL, brief, SMALL.replace(eval_batches=1)
    whole, found, short = (losses_of(train_runs(of, random_splits(), runs, FLOAT32))[runs[0]] for of in protocols)
    assert (found.val, found.claim) == ((short.val[0], whole.val[1]), whole.claim)
    assert brief.n_eval_batches == SMALL.n_eval_batches - 1
