"""Models in eval mode, pretrained, frozen, or with adapters."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from dropout_decay import DropoutScheduler, InputError, Schedule
from dropout_decay.schedules.formula.terms import PUBLISHED
from tests.schedules.training.support import Masks, assert_drops, build, loss_of

SIZES = {"unique_tokens": [100, 200], "tokens_per_step": 8}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    build("llama-sdpa").save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options))


def take_step(model, optimizer):
    loss_of(model).backward()
    optimizer.step()


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_step_in_eval_mode_is_an_error(saved, is_linked):
    model = AutoModelForCausalLM.from_pretrained(saved)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = DropoutScheduler(model, [0.1], 1, optimizer=optimizer if is_linked else None)
    with pytest.raises(InputError, match=r"in eval mode.*model\.train\(\)"):
        take_step(model, optimizer)
    take_step(model.train(), optimizer)
    # Evaluating before the scheduler's step is no mistake, nor is training another model meanwhile.
    model.eval(), scheduler.step()
    take_step(other := build("nano"), torch.optim.AdamW(other.parameters()))
    scheduler.remove()
    take_step(model, optimizer)


def test_a_part_may_be_in_eval_mode_only_if_it_is_frozen_or_excluded():
    model = nn.ModuleDict({"student": build("nano"), "teacher": build("nano").eval()})
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = DropoutScheduler(model, [0.1], 1)
    with pytest.raises(InputError, match=r"while teacher\.drop, "):
        optimizer.step()
    model.teacher.requires_grad_(False)
    optimizer.step()
    model.teacher.requires_grad_(True)
    newer = DropoutScheduler(model, [0.1], 1, exclude="teacher")
    optimizer.step()
    assert len(scheduler.controlled) == 2 * len(newer.controlled)


def test_a_formula_refuses_fine_tuning_unless_it_is_overruled(saved):
    loaded, frozen = AutoModelForCausalLM.from_pretrained(saved), build("llama-sdpa")
    frozen.model.requires_grad_(False)
    for model, sign in [
        (loaded, "from_pretrained"),
        (nn.Sequential(copy.deepcopy(loaded).to(torch.bfloat16)), "from_pretrained"),
        (frozen, "mostly frozen"),
        (with_lora(build("llama-sdpa")), "mostly frozen"),
    ]:
        with pytest.raises(InputError, match=rf"{sign}.*huggingface\.tune.*from_scratch=True"):
            DropoutScheduler(model, PUBLISHED, 1, **SIZES)
        assert DropoutScheduler(model, PUBLISHED, 1, from_scratch=True, **SIZES).rate > 0
    assert DropoutScheduler(loaded, Schedule("mine", [0.1]), 1).rate == 0.1


def test_a_model_from_a_downloaded_config_is_not_pretrained(saved):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(saved, tie_word_embeddings=True))
    assert DropoutScheduler(model, PUBLISHED, 1, **SIZES).rate > 0


@pytest.mark.parametrize("options", [{"lora_dropout": 0.0}, {"lora_dropout": 0.1}, {"use_dora": True}], ids=str)
def test_the_rate_reaches_the_adapters(options):
    model = with_lora(build("llama-sdpa"), **options).train()
    keys, dropped = list(model.state_dict()), []
    kinds = [type(module) for module in model.modules()]
    DropoutScheduler(model, [0.4], 1, include="*.lora_dropout").remove()
    assert [type(module) for module in model.modules()] == kinds
    scheduler = DropoutScheduler(model, Schedule("s", [0.4]), 1)
    for name, module in model.named_modules():
        if name.endswith("lora_dropout.default"):
            module.register_forward_hook(lambda _, given, output: dropped.append((output == 0)[given[0] != 0]))
    with Masks() as masks:
        loss_of(model).backward()
    assert (len(dropped), len(masks.take()), len(scheduler.controlled)) == (4, 11, 11)
    assert_drops(dropped, 0.4)
    assert list(model.state_dict()) == keys
