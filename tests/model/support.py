"""Counting what a step asks of a device."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dropout_decay.model.gpt.stack import Stack
from tests.support import PORTABLE


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launched, self.others = Counter(), Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        name = operation.overloadpacket.__name__
        is_free = operation.is_view or "empty" in name or name == "_unsafe_view"
        (self.others if is_free else self.launched)[name] += 1
        return operation(*arguments, **named or {})


def count_operations(protocol, seeds):
    """Of a step with the kernels that MPS has: those that launch work, and the rest."""
    stack = Stack(protocol, seeds, torch.zeros(1000, dtype=torch.int32), PORTABLE)
    steps = stack.train(2, 1000, dropout=0.1, lr=1e-3, weight_decay=0.1)
    next(steps)
    with _Counting() as counting:
        next(steps)
    return counting.launched, counting.others
