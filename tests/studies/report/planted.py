"""Output folders with known losses, made without training."""

import math
import random
from dataclasses import replace
from statistics import fmean

from dropout_decay import Protocol
from dropout_decay.model.run import Losses, Run, TracePoint, mean_losses
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.search.runs.cell import cell_name
from dropout_decay.search.runs.identity import run_id
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import CellRow, LabelRow, RunRow, SearchRow, TrialRow

PROTOCOL = Protocol(
    model="2x4x64", stream_token_caps=(2000, 4000, 8000, 16000, 32000), stage_steps=100, batch_size=8, block_size=64,
    vocab_size=1024, log_every=25,
)  # fmt: skip
OWN_STAGES = tuple(Stage(1000, 100, 100 * number**2, number, 5) for number in range(1, 6))
BEST = (0.4, 0.3, 0.2, 0.1, 0.0)
HOSTILE = "=</script><img src=x onerror=alert(1)> <b>|`$a_b$` \\& [x](y) 50%"


def planted_losses(schedule, seed):
    """A quadratic about `BEST`, and a level for each seed. A learning rate of 1 diverges in the third stage."""
    final = 4 + 0.01 * seed + fmean((rate - best) ** 2 for rate, best in zip(schedule.dropout, BEST, strict=True))

    def at(step):
        return math.inf if schedule.lr == 1 and step > 200 else final + (1 - step / 500) ** 2 * 2

    val = tuple(at(step) for step in range(100, 501, 100))
    trace = tuple(TracePoint(step, at(step), at(step) - 1) for step in range(25, 501, 25))
    return Losses(val, tuple(loss - 1 for loss in val), val[-1] + 0.1, trace)


def plant(folder, schedules, seeds=(1, 2, 3), role="run", corpus="planted", protocol=PROTOCOL):
    folder.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(folder, create=True)
    stages = tuple(replace(stage, difficulty=2.5) for stage in protocol.stages) if protocol else OWN_STAGES
    name = cell_name(corpus, PROTOCOL)
    ledger.add(CellRow(corpus, name, corpus, corpus, corpus, 0.5, "2x4x64", stages, "hash", protocol))
    runs = [(run_id(corpus, run := Run(schedule, seed)), run) for schedule in schedules for seed in seeds]
    ledger.add(*(LabelRow(key, role, run.schedule.name, corpus) for key, run in runs))
    rows = [RunRow.of(key, run, planted_losses(run.schedule, run.seed)) for key, run in runs]
    if not protocol:
        rows = [replace(row, losses=replace(row.losses, train=(math.nan,) * 5, trace=())) for row in rows]
    ledger.add(*rows)
    if role == "search":
        by_trial = [rows[first : first + len(seeds)] for first in range(0, len(rows), len(seeds))]
        trials = (
            TrialRow(name, number, [[row.id for row in of]], mean_losses([row.losses for row in of]), None)
            for number, of in enumerate(by_trial)
        )
        ledger.add(SearchRow(name, [corpus], is_control=False), *trials)
    return ledger


def statics(*rates):
    return [Schedule.static(rate, len(BEST)) for rate in rates]


def random_trials(count):
    rng = random.Random(0)
    return [Schedule(f"trial_{number}", tuple(rng.uniform(0, 0.7) for _ in BEST)) for number in range(count)]
