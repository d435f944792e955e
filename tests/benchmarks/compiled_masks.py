"""Whether masks under `torch.compile` are independent across channels, and the same backwards as forwards.

python tests/benchmarks/compiled_masks.py cuda

The first rows have no scheduler, and show whether this device and version have the fault. It exits with 1 if a row
with a scheduler has it.
"""

import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dropout_decay import DropoutScheduler, Schedule

RATE, SHAPE = 0.5, (8, 64, 1024)


class Channels(nn.Module):
    """The fault needs dropout to follow a copy into another layout, as it does after attention."""

    def __init__(self, is_checkpointed):
        super().__init__()
        self.is_checkpointed, self.site, self.dropout = is_checkpointed, nn.Identity(), nn.Dropout(RATE)

    def inner(self, x):
        return self.dropout(self.site(x.transpose(1, 2).contiguous()))

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) if self.is_checkpointed else self.inner(x)


def is_sound(name, model, device):
    torch.compiler.reset()
    ones = torch.ones(SHAPE, device=device, requires_grad=True)
    output = torch.compile(model)(ones)
    output.sum().backward()
    kept = output != 0
    # Independent masks agree in half of their pairs.
    agreements = [(kept[..., shift:] == kept[..., :-shift]).float().mean().item() for shift in (1, 2, 3, 4)]
    agreements += [(kept[:, shift:] == kept[:, :-shift]).float().mean().item() for shift in (1, 2, 3, 4)]
    worst, share = max(agreements, key=lambda of: abs(of - 0.5)), 1 - kept.float().mean().item()
    wrong = (kept != (ones.grad.transpose(1, 2) != 0)).float().mean().item()
    holds = abs(worst - 0.5) < 0.005 and abs(share - RATE) < 0.005 and not wrong
    facts = f"dropped {share:.4f}, neighbours agree {worst:.4f}, backward differs {wrong:.4f}"
    print(f"{name:40}{facts}  {'ok' if holds else 'WRONG'}")
    return holds


def main(device="cpu"):
    for is_checkpointed in (False, True):
        is_sound("no scheduler" + ", checkpointed" * is_checkpointed, Channels(is_checkpointed), device)
    results = []
    for name, ramp, is_added in [("one rate", 0, False), ("a ramp", 1, False), ("an added site", 0, True)]:
        for is_checkpointed in (False, True):
            model = Channels(is_checkpointed)
            if is_added:
                model.dropout = nn.Identity()
            # Halfway through a stage, a ramp is at its mean.
            scheduler = DropoutScheduler(
                model, Schedule(name, [RATE], ramp), 1, add_sites={"site": "residual"} if is_added else False
            )
            results.append(is_sound(name + ", checkpointed" * is_checkpointed, model, device))
            scheduler.remove()
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
