import copy
import gc
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

from dropout_decay import DropoutScheduler, InputError
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.schedules.training.live_rate import _Traced
from tests.schedules.training.support import Masks, assert_drops, assert_model_drops, build, loss_of

RAMP = Schedule("ramp", (0.4, 0.2), ramp=1)


@pytest.fixture(autouse=True)
def fresh_compiler():
    gc.collect()  # an earlier test's scheduler gives its share of the limit back when it goes
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=256):
        yield
    torch.compiler.reset()


class Watcher:
    """A backend that sees only the masks drawn inside its graphs, so a fall back to eager shows as none."""

    def __init__(self):
        self.masks, self.n_graphs = Masks(), 0

    def __call__(self, graph, inputs):
        self.n_graphs += 1

        def run(*arguments):
            with self.masks:
                return graph(*arguments)

        return run


@pytest.mark.parametrize("name", ["encoder", "gpt2-eager", "llama-sdpa"])
def test_a_ramp_compiles_once_and_the_measured_share_follows_it(name):
    model, watcher = build(name), Watcher()
    scheduler = DropoutScheduler(model, RAMP, 6)
    compiled = torch.compile(model, backend=watcher, fullgraph=True)
    for _ in range(13):
        loss_of(compiled)
        assert_model_drops(name, watcher.masks.take(), scheduler.rate)
        scheduler.step()
    assert watcher.n_graphs == 1


@pytest.mark.parametrize("schedule", [RAMP, Schedule("few", (0.4, 0.2))], ids=["ramp", "few"])
@pytest.mark.parametrize("name", ["nameless", "softmax"])
def test_added_sites_reach_a_model_that_has_already_run_compiled(name, schedule):
    watcher = Watcher()
    compiled = torch.compile(build(name), backend=watcher, fullgraph=True)
    loss_of(compiled)
    scheduler = DropoutScheduler(compiled, schedule, 1)
    for _ in range(2):
        loss_of(compiled)
        assert len(watcher.masks.drawn) == 7
        assert_drops(watcher.masks.take(), scheduler.rate)
        scheduler.step()
    assert watcher.n_graphs == (2 if schedule.ramp else 3)


def test_a_memory_budget_that_would_draw_other_masks_backwards_is_refused():
    scheduler = DropoutScheduler(model := nn.Sequential(nn.Dropout(), nn.ReLU()), [0.4], 1)
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        with pytest.raises(InputError, match="budget = 1"):
            DropoutScheduler(model, [0.4], 1)
        with pytest.raises(RuntimeError, match="budget = 1"):
            torch.compile(model, backend="aot_eager")(torch.ones(4))
    scheduler.remove()


@pytest.mark.parametrize(("schedule", "n_graphs"), [(RAMP, 4), ([0.8, 0.7, 0.6, 0.5, 0.4, 0.3], 14)])
def test_a_model_that_has_already_run_compiled_stays_compiled(schedule, n_graphs):
    model, watcher, ones = nn.Sequential(nn.Dropout(0.1), nn.ReLU()), Watcher(), torch.ones(4000)
    compiled = torch.compile(model, backend=watcher)
    compiled.eval()(ones), compiled.train()(ones), watcher.masks.take()
    scheduler = DropoutScheduler(compiled, schedule, 2)
    for _ in range(12):
        assert_drops([compiled.train()(ones) == 0], scheduler.rate)
        assert_drops(watcher.masks.take(), scheduler.rate)
        assert torch.equal(compiled.eval()(ones), ones)
        scheduler.step()
    assert watcher.n_graphs == n_graphs


def test_a_search_may_put_many_schedulers_on_one_compiled_model():
    model, watcher, schedulers = nn.Sequential(nn.Dropout(), nn.ReLU()), Watcher(), []
    compiled = torch.compile(model, backend=watcher)
    for trial in range(10):
        # One that never runs must not take the model back when compiling starts.
        schedulers += [DropoutScheduler(model, Schedule("s", (rate,), ramp=1), 2) for rate in (0.01, 0.2 + trial / 50)]
        for _ in range(2):
            compiled(torch.ones(4000))
            assert_drops(watcher.masks.take(), schedulers[-1].rate)
            schedulers[-1].step()


def test_a_resumed_compiled_ramp_draws_the_same_masks():
    def start():
        torch.compiler.reset()
        model = nn.Sequential(nn.Dropout(), nn.ReLU())
        return torch.compile(model, backend="eager"), DropoutScheduler(model, RAMP, 6)

    model, scheduler = start()
    for _ in range(4):
        model(torch.ones(99))
        scheduler.step()
    state, random, expected = scheduler.state_dict(), torch.get_rng_state(), model(torch.ones(99))
    model, scheduler = start()
    scheduler.load_state_dict(state)
    torch.set_rng_state(random)
    assert torch.equal(model(torch.ones(99)), expected)


class Mixed(nn.Module):
    """Attention that returns its weights, and a rate that is compared and computed with."""

    def __init__(self):
        super().__init__()
        self.attention, self.dropout, self.channels = nn.MultiheadAttention(8, 1), 0.0, nn.Dropout1d()

    def forward(self, x):
        weights = self.attention(x, x, x)[1]
        if self.dropout > 0:
            x = x * (torch.rand_like(x) < 1 - self.dropout)
        return weights, x, self.channels(x.reshape(-1, 1) + 9)


def test_other_uses_of_a_rate_follow_it_forwards_and_backwards():
    model, counter = Mixed(), CompileCounterWithBackend("aot_eager")
    scheduler, graphs = DropoutScheduler(model, RAMP, 6), set()
    model.compile(backend=counter)
    for _ in range(12):
        x = torch.randn(32, 8, 8, requires_grad=True)
        outputs = model(x)
        assert_drops([output == 0 for output in outputs], scheduler.rate)
        assert torch.equal(torch.autograd.grad(outputs[1].sum(), x)[0], (outputs[1] != 0).float())
        graphs.add(counter.frame_count)
        scheduler.step()
    assert len(graphs) == 1


def test_after_compiling_a_model_still_runs_eagerly_copies_and_saves(tmp_path):
    model = nn.ModuleDict({"falcon": build("falcon-sdpa"), "encoder": build("encoder"), "lstm": nn.LSTM(2, 2, 2)})
    scheduler = DropoutScheduler(model, RAMP, 2)

    def results():
        torch.manual_seed(1)
        return loss_of(model.falcon), loss_of(model.encoder), model.lstm(torch.ones(9, 2))[0].sum()

    before = results()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert not isinstance(model.lstm.dropout, float)
    assert results() == before
    assert type(copy.deepcopy(model).lstm.dropout) is float
    model.falcon.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["hidden_dropout"] == 0 != scheduler.rate


def test_the_compilers_limit_is_untouched_until_something_is_compiled():
    scheduler = DropoutScheduler(model := nn.Dropout(), RAMP, 6)
    scheduler.step()
    assert (type(model.p), torch._dynamo.config.recompile_limit) == (float, 8)


def test_the_compilers_limit_is_put_back_when_the_scheduler_is_gone():
    scheduler = DropoutScheduler(model := nn.Sequential(nn.Dropout(), nn.ReLU()), [0.4, 0.2], 1)
    for _ in range(2):
        torch.compile(model, backend="eager")(torch.ones(4))
        scheduler.step()
    assert torch._dynamo.config.recompile_limit > 8
    del scheduler
    gc.collect()
    assert torch._dynamo.config.recompile_limit == 8


@given(st.sampled_from(["none", "causal", "bool", "float"]), st.sampled_from([1, 2, 4]), st.none() | st.floats(0.1, 2))
def test_written_out_attention_is_pytorchs(masking, n_key_heads, scale):
    torch.manual_seed(0)
    inputs = [torch.randn(2, *shape, 8, requires_grad=True) for shape in [(4, 5), *[(n_key_heads, 7)] * 2]]
    sees = torch.rand(2, 1, 5, 7) < 0.6
    sees[0, 0, 0] = False
    mask = {"bool": sees, "float": torch.randn(5, 7).masked_fill(~sees, -torch.inf)}.get(masking)
    results = []
    for rate in (0.0, _Traced(torch.tensor(0.0))):
        output = functional.scaled_dot_product_attention(
            *inputs, mask, rate, masking == "causal", scale=scale, enable_gqa=n_key_heads < 4
        )
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_written_out_dropout_scales_what_it_keeps(dtype):
    output = functional.dropout(torch.ones(4000, dtype=dtype), _Traced(torch.tensor(0.75)))
    assert (output.dtype, output.unique().tolist()) == (dtype, [0, 4])
    assert_drops([output == 0], 0.75)
