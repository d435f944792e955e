"""Dropout at every site of a transformer, whether or not it came with any."""

import copy
import io
import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dropout_decay import DropoutScheduler, InputError, Schedule
from tests.schedules.training.support import (
    BLOCK,
    HOME_MADE,
    TOKENS,
    WIDTH,
    Block,
    Masks,
    assert_drops,
    build,
    loss_of,
)

FROM_CONFIGS = ["gpt2", "llama", "qwen3", "gemma", "gpt_neox", "opt", "olmo2", "cohere", "mixtral"]
NAMES = [*(f"{kind}-sdpa" for kind in FROM_CONFIGS), "gemma2-eager", "bloom-eager", "encoder", *HOME_MADE]
BY_SITE, EMBEDDING, ATTENTION, RESIDUAL = Schedule("s", (0.3,), sites=(1, 3, 2)), 0.15, 0.45, 0.3
STEADY = Schedule("s", (0.3,))


def blocks_of(model):
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def use_checkpointing(model, reentrant=False):
    if hasattr(model, "config"):
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": reentrant})
        return model
    for block in blocks_of(model):
        block.forward = partial(checkpointed, block.forward, reentrant)
    return model


def checkpointed(forward, reentrant, x, **options):
    return checkpoint(partial(forward, **options), x, use_reentrant=reentrant)


def gradients(model):
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


class Sums(Masks):
    """Also collects the terms that are added to the residual stream."""

    def __init__(self):
        super().__init__()
        self.terms = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.add.Tensor and all(torch.is_tensor(of) for of in args):
            self.terms += [of.clone() for of in args if of.numel() == 16 * BLOCK * WIDTH and of.size(-1) == WIDTH]
        return super().__torch_dispatch__(function, types, args, kwargs)


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_each_site_drops_its_share(name, is_checkpointed):
    model, entering, tokens = build(name), [], TOKENS[:16].clamp(min=1)
    use_checkpointing(model) if is_checkpointed else None
    DropoutScheduler(model, BY_SITE, 1)
    blocks_of(model)[0].register_forward_pre_hook(lambda _, given: entering.append(given[0] == 0))
    with Sums() as seen:
        loss_of(model, tokens)
    assert_drops(entering, EMBEDDING)
    attention = [mask for mask in seen.drawn if mask.shape[-2:] == (BLOCK, BLOCK)]
    assert len(attention) == 2
    assert_drops(attention, ATTENTION)
    # A stream is zero only where all its terms so far are, so a share near the rate is a branch's.
    branches = [term == 0 for term in seen.terms if (term == 0).float().mean() > 0.22]
    assert len(branches) == 4
    assert_drops(branches, RESIDUAL)
    # The encoder has dropout of its own inside each feed-forward block.
    assert len(seen.drawn) == 7 + 2 * (name == "encoder")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama-sdpa", "opt-sdpa", "falcon-sdpa", "encoder", "softmax"])
def test_checkpointed_gradients_are_right_even_if_the_rate_changes_before_the_backward_pass(name, reentrant):
    found = []
    for model in (build(name), use_checkpointing(build(name), reentrant)):
        scheduler, loss = DropoutScheduler(model, Schedule("s", (0.5, 0.0, 0.2, 0.1)), 1), 0
        torch.manual_seed(1)
        for _ in range(3):
            loss = loss + loss_of(model)
            scheduler.step()
        loss.backward()
        assert set(scheduler.controlled.values()) == {0.1}
        found.append(gradients(model))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", ["llama-sdpa", "nano"])
def test_checkpointed_gradients_are_right_while_other_code_is_compiled(name):
    found = []
    for model in (build(name), use_checkpointing(build(name))):
        torch.compiler.reset()
        scheduler = DropoutScheduler(model, Schedule("s", (0.5, 0.1)), 1)
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        torch.manual_seed(1)
        loss = loss_of(model)
        scheduler.step()
        torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
        loss.backward(), scheduler.remove()
        found.append(gradients(model))
        assert not any(module._forward_pre_hooks for module in model.modules())
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", ["llama-sdpa", "opt-sdpa", "falcon-sdpa", "encoder", "nameless"])
def test_the_model_is_saved_and_evaluated_as_before_and_the_scheduler_can_be_removed(name):
    def facts(model):
        config = model.config.to_dict() if hasattr(model, "config") else None
        with torch.no_grad():
            loss = loss_of(model.eval()).item()
        return list(model.state_dict()), repr(model).count("\n"), config, loss

    def training_loss(model):
        torch.manual_seed(1)
        return loss_of(model.train()).item()

    model, untouched = build(name), build(name)
    scheduler = DropoutScheduler(model, Schedule("s", (0.5, 0.4)), 1)
    scheduler.step()
    assert facts(model) == facts(untouched)
    torch.save(copy.deepcopy(model), io.BytesIO())
    assert training_loss(model) != training_loss(untouched)
    scheduler.remove()
    assert training_loss(model) == training_loss(untouched)
    assert not any(of._forward_hooks or of._forward_pre_hooks or "forward" in vars(of) for of in model.modules())
    with pytest.raises(InputError, match="has been removed"):
        scheduler.step()


def test_a_config_is_saved_with_its_own_rates(tmp_path):
    model = build("falcon-sdpa")
    for rate in (0.2, 0.4):
        DropoutScheduler(model, [rate], 1)
    model.save_pretrained(tmp_path)
    assert (model.config.hidden_dropout, json.loads((tmp_path / "config.json").read_text())["hidden_dropout"]) == (
        0.4,
        0,
    )


def test_finding_the_sites_leaves_no_mark():
    model, calls = build("nano").eval(), []
    model.h[0].two.insert(0, nn.BatchNorm1d(5))
    model.register_forward_hook(lambda *_: calls.append(1))
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert DropoutScheduler(model, STEADY, 1).sites["h.0.two.4"] == "residual"
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random)
    assert (calls, model.training, model.h[0].training) == ([], False, False)


def test_a_list_of_rates_adds_sites_only_if_asked_and_a_new_scheduler_replaces_the_old():
    model = build("llama-sdpa")
    for schedule, add_sites, n_masks in [([0.3], True, 7), (STEADY, None, 7), ([0.3], None, 2), (STEADY, False, 2)]:
        DropoutScheduler(model, schedule, 1, add_sites=add_sites)
        with Masks() as masks:
            loss_of(model)
        assert len(masks.take()) == n_masks


def test_an_excluded_site_is_neither_added_nor_doubled():
    assert len(DropoutScheduler(build("llama-sdpa"), STEADY, 1, exclude="model.layers.0").controlled) == 4
    assert not any("added" in name for name in DropoutScheduler(build("gpt2-sdpa"), STEADY, 1, exclude="*.mlp").sites)


def test_masks_are_paired_between_rates_whatever_came_before():
    def masks_at_the_second_step(rates, seed=1):
        model = build("llama-sdpa")
        torch.manual_seed(seed)
        scheduler = DropoutScheduler(model, Schedule("s", rates), 1)
        loss_of(model), scheduler.step()
        with Masks() as masks:
            loss_of(model), loss_of(model)
        return torch.stack([mask for mask in masks.take() if mask.size(-1) == WIDTH])

    low, high = masks_at_the_second_step((0.0, 0.2)), masks_at_the_second_step((0.5, 0.4))
    assert not (low & ~high).any()
    assert len(low.flatten(1).unique(dim=0)) == 10
    assert_drops([low & masks_at_the_second_step((0.0, 0.2), seed=2)], 0.2**2)


def test_parts_that_only_a_loop_joins_get_one_embedding_site():
    model = nn.ModuleDict({"embed": nn.Embedding(9, WIDTH), "h": nn.ModuleList(Block("nameless") for _ in range(2))})
    sites = DropoutScheduler(model, STEADY, 1).sites
    assert [name for name, site in sites.items() if site == "embedding"] == ["h.0.added_input_dropout"]
    model["embed_dropout"] = nn.Dropout()
    assert list(DropoutScheduler(model, STEADY, 1).sites.values()).count("embedding") == 1


def test_a_model_without_attention_blocks_gets_nothing_added():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.inner, self.drop = nn.Embedding(9, 5), nn.Linear(5, 5), nn.Dropout()

        def forward(self, ids):
            x = self.embed(ids)
            return self.drop(x + self.inner(x)).softmax(-1)

    assert list(DropoutScheduler(Residual(), STEADY, 1).controlled) == ["drop"]


class Annotated(Block):
    def forward(self, x: OnlyForTypeCheckers):  # noqa: F821
        return super().forward(x)


def test_annotations_are_not_evaluated():
    assert len(DropoutScheduler(Annotated("nameless"), STEADY, 1).sites) == 4


class Fussy(Block):
    def forward(self, x, *, secret):
        return super().forward(x)


class Literal(Block):
    def forward(self, x):
        return x + functional.dropout(self.one(x), 0.1, self.training)


@pytest.mark.parametrize(
    ("kind", "reason"), [(Fussy, "did not run on a made-up input"), (Literal, "fixed rate of 0.1")]
)
def test_sites_that_cannot_be_found_are_refused_until_they_are_named(kind, reason):
    model = build("nameless")
    model.h = nn.ModuleList(kind("nameless") for _ in range(2))
    with pytest.raises(InputError, match=rf"{reason}.*add_sites=\{{'wte': 'embedding', 'h.\*.two': 'residual'\}}"):
        DropoutScheduler(model, STEADY, 1)
    named = {"wte": "embedding", "h.*.two": "residual", "h.*.one": "attention"}
    DropoutScheduler(model, BY_SITE, 1, add_sites=named)
    with Masks() as masks:
        Block.forward(model.h[1], model.wte(TOKENS))
    for mask, rate in zip(masks.take(), [EMBEDDING, ATTENTION, RESIDUAL], strict=True):
        assert_drops([mask], rate)
    with pytest.raises(InputError, match="matches no module"):
        DropoutScheduler(model, STEADY, 1, add_sites={"mlp": "residual"})


def test_a_run_that_began_without_added_sites_goes_on_without():
    saved_by_the_release = {"format_version": 1, "step": 1, "stream_size": None, "last_rates": [0.3] * 3}
    scheduler = DropoutScheduler(model := build("llama-sdpa"), Schedule("s", (0.3, 0.2)), 1)
    with_sites = scheduler.state_dict()
    with pytest.warns(UserWarning, match="goes on without"):
        scheduler.load_state_dict(saved_by_the_release)
    with Masks() as masks:
        loss_of(model)
    assert len(masks.drawn) == 2
    assert_drops(masks.take(), 0.2)
    with pytest.raises(InputError, match="added at 5 places, and now has it at 0"):
        scheduler.load_state_dict(with_sites)
