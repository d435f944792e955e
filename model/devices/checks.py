"""Checking that an engine computes what the CPU does. A device can be silently wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dropout_decay.base.errors import InputError
from dropout_decay.model.devices.engine import Engine
from dropout_decay.model.gpt.kernels.interface import Dropout, Site
from dropout_decay.model.gpt.kernels.plain import NoiseSource, PlainKernels, device_noise, host_noise
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.randomness import dropout_keys
from dropout_decay.schedules.knobs import SITES
lazy from dropout_decay.model.gpt.kernels.fused_dropout import hashed_noise

# Sizes that are not powers of two. The block is no longer than a head, so that a mask can be read back.
PROTOCOL = Protocol(model="2x2x80", batch_size=4, block_size=40, vocab_size=331, stage_steps=8, lr=1e-3)
SEEDS, RATES = (1, 2, 1), (0.1, 0.3, 0.0)
_N_TOKENS = 2000
_CPU = Engine(device="cpu", precision="float32", kernels="host")


@dataclass(frozen=True)
class Check:
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def _tokens(engine: Engine) -> Tensor:
    # Skewed, so that there is something to learn.
    uniform = torch.rand(_N_TOKENS, generator=torch.Generator().manual_seed(0))
    return (uniform**3 * PROTOCOL.vocab_size).int().to(engine.device)


def _train(stack: Stack, n_steps: int) -> Stack:
    list(stack.train(n_steps, _N_TOKENS, dropout=RATES, lr=PROTOCOL.lr, weight_decay=PROTOCOL.weight_decay))
    return stack


def _noise_of(engine: Engine) -> NoiseSource:
    """The engine's own noise, brought to the CPU."""
    source: NoiseSource = host_noise if engine.kernels == "host" else device_noise
    if engine.kernels == "triton":
        source = hashed_noise
    return lambda key, site, shape, device: source(key, site, shape, torch.device(engine.device)).to(device)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def _gradient_error(found: Stack, expected: Stack) -> float:
    """The worst of any member and kind of weight, read from AdamW's running mean of the gradient."""
    states = [(found.export(member), expected.export(member)) for member in range(len(SEEDS))]
    errors = [_relative_error(ours[name], theirs[name]) for ours, theirs in states for name in ours if "mean" in name]
    return float(np.max(errors))  # unlike `max`, this keeps a NaN


def _all_weights(stack: Stack) -> Tensor:
    states = map(stack.export, range(len(SEEDS)))
    return torch.cat([values.flatten() for state in states for name, values in state.items() if "weight" in name])


def check_step(engine: Engine) -> list[Check]:
    """Three steps with dropout, so that a captured graph is replayed too."""
    kernels = PlainKernels(PROTOCOL, torch.device("cpu"), torch.float32, _noise_of(engine))
    expected = Stack(PROTOCOL, SEEDS, _tokens(_CPU), _CPU, kernels)
    found = _train(Stack(PROTOCOL, SEEDS, _tokens(engine), engine), 3)
    initial = _all_weights(expected)
    _train(expected, 3)

    starts = torch.arange(3 * PROTOCOL.batch_size).view(3, -1) * PROTOCOL.block_size
    loss = (found.evaluate(starts.to(engine.device)).cpu() - expected.evaluate(starts)).abs().max()
    update = _relative_error(_all_weights(found) - initial, _all_weights(expected) - initial)
    errors = {"loss": float(loss), "gradient": _gradient_error(found, expected), "update": update}
    # AdamW's first updates are nearly signs, which rounding flips where a gradient is close to zero.
    limits = (2e-3, 0.04, 0.08) if engine.precision == "bfloat16" else (1e-4, 1e-3, 5e-3)
    return list(map(Check, errors, errors.values(), limits, strict=True))


def dropped_elements(engine: Engine, rates: tuple[float, ...], step: int, site_number: int) -> tuple[Tensor, Tensor]:
    """Which elements the engine's kernels drop from a residual branch, and from attention: each [members, n]."""
    kernels, shape, members = engine.build_kernels(PROTOCOL), PROTOCOL.shape, len(rates)
    keys = dropout_keys(range(members), range(step, step + 1))[0]
    by_kind = torch.tensor([rates] * len(SITES), device=engine.device)
    site = Site(Dropout(by_kind, torch.from_numpy(keys.view(np.int64)).to(engine.device), keys), site_number)

    stream = torch.zeros(members, PROTOCOL.tokens_per_step, shape.width, device=engine.device)
    kernels.add_norm(stream, torch.ones_like(stream, dtype=engine.dtype), site)

    # With equal scores and one-hot values, each output channel is one attention weight.
    qkv = torch.zeros(members, PROTOCOL.batch_size, PROTOCOL.block_size, 3, shape.heads, shape.head_size)
    qkv[:, :, :, 2] = torch.eye(PROTOCOL.block_size, shape.head_size)[:, None]
    mixed, _ = kernels.attend(qkv.view(*stream.shape[:2], -1).to(engine.device, engine.dtype), site)
    weights = mixed.cpu().view_as(qkv[:, :, :, 2]).transpose(2, 3)
    is_past = torch.ones(PROTOCOL.block_size, shape.head_size, dtype=torch.bool).tril()
    return stream.cpu().flatten(1) == 0, weights[..., is_past].flatten(1) == 0


def check_drop_shares(engine: Engine) -> list[Check]:
    """Each limit is five standard errors."""
    return [
        Check(name, float((dropped.float().mean(1) - torch.tensor(RATES)).abs().max()), 2.5 / dropped.shape[1] ** 0.5)
        for name, dropped in zip(
            ("residual drop share", "attention drop share"), dropped_elements(engine, RATES, 0, 1), strict=True
        )
    ]


def check_resume(engine: Engine) -> list[Check]:
    unbroken = _train(Stack(PROTOCOL, SEEDS, _tokens(engine), engine), 3)
    resumed = Stack(PROTOCOL, SEEDS, _tokens(engine), engine)
    resumed.restore([unbroken.export(member) for member in range(len(SEEDS))], unbroken.steps_done)
    error = _gradient_error(_train(resumed, 3), _train(unbroken, 3))
    # A GPU sums the embedding's gradient in no fixed order.
    return [Check("resume", error, 0.0 if engine.kind == "cpu" else 0.02 if engine.precision == "bfloat16" else 1e-3)]


def check_products(engine: Engine, protocol: Protocol = PROTOCOL) -> list[Check]:
    """A protocol's longest sums at their real sizes, each written into the middle of a buffer, as gradients are."""
    kernels, width, errors = engine.build_kernels(protocol), protocol.shape.width, []
    generator = torch.Generator().manual_seed(0)
    for length in (protocol.tokens_per_step, protocol.vocab_size):
        left, right = torch.randn(2, 2, length, width, generator=generator).to(engine.dtype)
        layers = torch.zeros(2, 2, width, width, dtype=engine.dtype, device=engine.device)
        kernels.long_product(left.to(engine.device).mT, right.to(engine.device), out=layers[1])
        errors.append(_relative_error(layers[1].cpu().float(), left.float().mT @ right.float()))
    return [Check("long products", float(np.max(errors)), 0.02 if engine.precision == "bfloat16" else 1e-4)]


def run_checks(engine: Engine, *, short: bool) -> tuple[list[Check], list[str]]:
    checks, crashes = [], []
    for check in (check_step, check_drop_shares, *([] if short else [check_products, check_resume])):
        try:
            with torch.cuda.device(engine.cuda_device):
                checks += check(engine)
        except Exception as error:  # whatever a driver or compiler raises belongs in the verdict
            crashes.append(f"{check.__name__}: {type(error).__name__}: {error}")
    return checks, crashes


def _refuse_failures(engine: Engine, checks: list[Check], crashes: Sequence[str] = ()) -> None:
    if failures := [*(check.name for check in checks if not check.passed), *crashes]:
        raise InputError(
            f"{engine.device} does not compute what the CPU does ({'; '.join(failures)}). Use --device cpu, "
            "and report the output of `dropout-decay doctor`."
        )


def require_sound(engine: Engine) -> None:
    """The short form, for devices that have been silently wrong before."""
    _refuse_failures(engine, *run_checks(engine, short=True))


def require_sound_products(engine: Engine, protocol: Protocol) -> None:
    _refuse_failures(engine, check_products(engine, protocol))
