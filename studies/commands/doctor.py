"""`doctor`: a verdict on this device, fit to paste into a bug report."""

import platform
from dataclasses import dataclass

import torch

from dropout_decay.base.versions import versions
from dropout_decay.model.devices.checks import Check, run_checks
from dropout_decay.model.devices.engine import Engine, choose_engine
from dropout_decay.model.devices.timing import PlainLoop, measure_cost, seconds_per_call
from dropout_decay.model.protocol import Protocol
from dropout_decay.studies.config.study import load_study

_STACKED_RUNS = 8


@dataclass(frozen=True)
class Speed:
    """Milliseconds per step of one run."""

    model: str
    plain_loop: float
    lone_run: float
    stacked_run: float
    stacked_runs: int


@dataclass(frozen=True)
class Diagnosis:
    passed: bool
    engine: str
    hardware: str
    versions: dict[str, str]
    checks: list[Check]
    crashes: list[str]
    speed: Speed | None


def _measure_speed(engine: Engine) -> Speed:
    protocol = Protocol() if engine.kind == "cuda" else load_study("quick").protocol
    # The fused attention of MPS can refuse dropout, so there the plain loop is spared it.
    loop = PlainLoop(protocol, torch.device(engine.device), 0.0 if engine.kind == "mps" else 0.14)
    windows = torch.randint(protocol.vocab_size, (protocol.batch_size, protocol.block_size + 1), device=engine.device)

    def train(n_steps: int) -> None:
        for _ in range(n_steps):
            loop.step(windows)
        loop.weights[0][0, 0].item()

    train(2)
    plain = seconds_per_call(train, 1.0)
    lone, stacked = (measure_cost(protocol, n_runs, engine).step_seconds for n_runs in (1, _STACKED_RUNS))
    return Speed(protocol.model, 1e3 * plain, 1e3 * lone, 1e3 * stacked, _STACKED_RUNS)


def diagnose(device: str, precision: str) -> Diagnosis:
    engine = choose_engine(device, precision)
    checks, crashes = run_checks(engine, short=False)
    passed = not crashes and all(check.passed for check in checks)
    chip = torch.cuda.get_device_name(engine.device) if engine.kind == "cuda" else f"{torch.get_num_threads()} cores"
    hardware = f"{platform.platform()}, {chip}"
    return Diagnosis(
        passed, str(engine), hardware, versions(), checks, crashes, _measure_speed(engine) if passed else None
    )
