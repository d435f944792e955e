"""Dropout noise for the plain kernels: uniform over the int16 range, drawn from a key and a site."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dropout_decay.model.kernels.interface import NOISE_LEVELS
from dropout_decay.model.randomness import derive

NoiseSource = Callable[[int, int, tuple[int, int], torch.device], Tensor]


def host_noise(key: int, site: int, shape: tuple[int, int], device: torch.device) -> Tensor:
    """Four values from each 64 random bits, many times cheaper on a CPU than `torch.rand`."""
    count = math.prod(shape)
    bits = np.random.SFC64((key, site)).random_raw(-(-count // 4))
    return torch.from_numpy(bits.view(np.int16)[:count]).view(shape).to(device)


def device_noise(key: int, site: int, shape: tuple[int, int], device: torch.device) -> Tensor:
    """From a freshly seeded generator: MPS can neither restore one's state nor shift integers reliably."""
    seed = int(derive(np.array([key], dtype=np.uint64), site)[0])
    generator = torch.Generator(device).manual_seed(seed)
    noise = torch.empty(shape, device=device)
    return noise.uniform_(-NOISE_LEVELS / 2, NOISE_LEVELS / 2, generator=generator)
