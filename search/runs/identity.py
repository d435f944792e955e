"""When two runs are the same run. Nothing else decides it."""

import hashlib

from dropout_decay.base.files import content_hash
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Run
from dropout_decay.schedules.knobs import KNOBS

# Stored keys were made of these knobs' values alone, in this order.
_FIRST_KNOBS = ("dropout", "lr", "weight_decay")


def run_id(cell_key: str, run: Run, n_stages: int | None = None) -> str:
    """The identity of a run, or of its first `n_stages`. Its name, and knobs at their defaults, are no part of it."""
    return content_hash([cell_key, run.schedule.definition(n_stages), run.seed])[:32]


def stage_keys(cell_key: str, protocol: Protocol, run: Run, rounding: object, n_stages: int) -> list[str]:
    """A run's identity after each stage, for the cache that all folders share.

    So it names the engine too, and takes the knobs step by step, as the trainer does: runs that differ only in a late
    cool-down share their early stages.
    """
    so_far, keys = hashlib.sha256(content_hash([cell_key, run.seed, rounding]).encode()), []
    for stage in range(n_stages):
        values = protocol.knob_values(run.schedule, stage)
        so_far.update(b"".join(values.pop(name).tobytes() for name in _FIRST_KNOBS))
        for name, of_steps in values.items():
            if (of_steps != getattr(protocol, name, KNOBS[name].default)).any():
                so_far.update(name.encode() + of_steps.tobytes())
        keys.append(so_far.hexdigest()[:40])
    return keys
