"""The choice of device, precision and kernels: whatever changes a run's rounding."""

import os
import re
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.base.record import Record
from dropout_decay.model.gpt.kernels.interface import Kernels
from dropout_decay.model.gpt.kernels.plain import PlainKernels, device_noise, host_noise
from dropout_decay.model.protocol import Protocol
lazy from dropout_decay.model.gpt.kernels.fused import FusedKernels

# Raise this whenever a change would give an old run other losses.
ENGINE_VERSION = 1
PRECISIONS = ("bfloat16", "float32")
LARGEST_TRITON_HEAD = 128
# On Apple's M1 and M2, `bmm` can be silently wrong when it sums 32,767 terms or more.
_LONGEST_SUM = 16_384


class Engine(Record):
    device: str
    precision: Literal["bfloat16", "float32"]
    # "host" and "portable" are the plain kernels, with noise from numpy or from the device's generator.
    kernels: Literal["host", "portable", "triton"]
    version: int = ENGINE_VERSION

    @property
    def kind(self) -> str:
        return torch.device(self.device).type

    @property
    def rounding(self) -> dict[str, object]:
        """Equal for engines whose runs can be paired: which card of a kind does not matter."""
        return self.model_dump() | {"device": self.kind}

    @property
    def cuda_device(self) -> str | int:
        """For `torch.cuda.device`, which does nothing with -1."""
        return self.device if self.kind == "cuda" else -1

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bfloat16" else torch.float32

    @property
    def is_bound_by_dispatch(self) -> bool:
        """As MPS is, where fewer and larger operations are quicker. A CPU prefers those that fit in its cache."""
        return self.kernels == "portable" and self.precision == "float32"

    def fuses(self, protocol: Protocol) -> bool:
        return self.kernels == "triton" and protocol.shape.head_size <= LARGEST_TRITON_HEAD

    def build_kernels(self, protocol: Protocol) -> Kernels:
        device = torch.device(self.device)
        if self.fuses(protocol):
            return FusedKernels(protocol, device, self.dtype)
        if self.kernels == "host":
            return PlainKernels(protocol, device, self.dtype, host_noise)
        return PlainKernels(protocol, device, self.dtype, device_noise, _LONGEST_SUM)

    def captures(self, kernels: Kernels) -> bool:
        # The plain kernels seed their noise on the host, which a graph would freeze.
        return self.kind == "cuda" and not isinstance(kernels, PlainKernels)

    def __str__(self) -> str:
        return f"{self.device}, {self.precision}, {self.kernels} kernels"


def present_devices() -> list[str]:
    """The devices of this machine, best first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def _is_fast_at_bf16(device: str) -> bool:
    if device.startswith("cuda"):
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def _can_run_triton() -> bool:
    """It compiles a C extension on first use."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    return bool(find_spec("triton")) and any(map(shutil.which, compilers)) and has_headers


def _check_not_too_old(device: str) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    built_for = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    if 10 * major + minor < (oldest := min(built_for, default=0)):
        raise InputError(
            f"{device} has compute capability {major}.{minor}, but this build of PyTorch needs {oldest / 10} or more. "
            "Install a build for an older CUDA from pytorch.org, or use --device cpu."
        )


def choose_engine(device: str = "auto", precision: str = "auto") -> Engine:
    """The fastest safe engine on `device`. A device that is missing is refused, not replaced."""
    present = present_devices()
    chosen = {"auto": present[0], "cuda": "cuda:0"}.get(device, device)
    if chosen not in present:
        raise InputError(f"Device {device!r} is not available. This machine has: {', '.join(present)}.")
    if chosen.startswith("cuda"):
        _check_not_too_old(chosen)
    if precision == "auto":
        precision = "bfloat16" if _is_fast_at_bf16(chosen) else "float32"
    elif precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision!r}. {suggestion(precision, PRECISIONS)}")
    fused = chosen != "cpu" and precision == "bfloat16" and _is_fast_at_bf16(chosen) and _can_run_triton()
    kernels = "triton" if fused else "host" if chosen == "cpu" else "portable"
    return Engine.model_validate({"device": chosen, "precision": precision, "kernels": kernels})


def engine_like(earlier: Engine, device: str, precision: str, holder: object) -> Engine:
    """An engine whose runs can be paired with those of `earlier`, which `holder` holds: they must round alike."""
    engine = choose_engine(
        earlier.kind if device == "auto" else device, earlier.precision if precision == "auto" else precision
    )
    if engine.rounding != earlier.rounding:
        ours, theirs = (
            f"{of}" if earlier.version == ENGINE_VERSION else f"{of}, engine version {of.version}"
            for of in (engine, earlier)
        )
        raise InputError(
            f"{holder} holds runs from {theirs}, which cannot be paired with runs from {ours}. "
            "Use the same release on that kind of device, or begin another job with another --output-dir."
        )
    return engine
