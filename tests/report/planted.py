"""Output folders with known losses, made without training."""

import math
import random
from statistics import fmean

from dropout_decay import Protocol
from dropout_decay.model.run import Losses, Run, TracePoint
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.cell import cell_name
from dropout_decay.search.ledger import Ledger

PROTOCOL = Protocol(
    model="2x4x64", stream_token_caps=(2000, 4000, 8000, 16000, 32000), stage_steps=100, batch_size=8, block_size=64,
    vocab_size=1024, log_every=25,
)  # fmt: skip
BEST = (0.4, 0.3, 0.2, 0.1, 0.0)
HOSTILE = "=</script><img src=x onerror=alert(1)> <b>|`$a_b$` \\& [x](y) 50%"


def planted_losses(schedule, seed):
    """A bowl about `BEST`, and a level for each seed. A learning rate of 1 diverges in the third stage."""
    final = 4 + 0.01 * seed + fmean((rate - best) ** 2 for rate, best in zip(schedule.dropout, BEST, strict=True))

    def at(step):
        return math.inf if schedule.lr == 1 and step > 200 else final + (1 - step / 500) ** 2 * 2

    val = tuple(at(step) for step in range(100, 501, 100))
    trace = tuple(TracePoint(step, at(step), at(step) - 1) for step in range(25, 501, 25))
    return Losses(val, tuple(loss - 1 for loss in val), val[-1] + 0.1, trace)


def plant(folder, schedules, seeds=(1, 2, 3), role="run", corpus="planted"):
    folder.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(folder, create=True)
    cell = {"name": cell_name(corpus, PROTOCOL), "corpus": corpus, "protocol": PROTOCOL.model_dump(mode="json")}
    cell |= {"corpus_fingerprint": corpus, "corpus_identity": corpus, "difficulty": 2.5, "bits_per_byte_per_nat": 0.5}
    ledger.note("cell", {corpus: cell})
    runs = [Run(schedule, seed) for schedule in schedules for seed in seeds]
    ledger.label(corpus, role, runs)
    ledger.add(corpus, {run: planted_losses(run.schedule, run.seed) for run in runs})
    return ledger


def statics(*rates):
    return [Schedule.static(rate, len(BEST)) for rate in rates]


def random_trials(count):
    rng = random.Random(0)
    return [Schedule(f"trial_{number}", tuple(rng.uniform(0, 0.7) for _ in BEST)) for number in range(count)]
