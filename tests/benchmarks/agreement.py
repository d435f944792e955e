"""Does speed change the science? One schedule's gain over a static rate, from three trainers.

    python tests/benchmarks/agreement.py BASELINE.py CORPUS

The trainers are the baseline's eager loop, and the product in float32 and in bf16, on the same tokens
under the `quick` protocol. The baseline draws its own random numbers, so only the means compare.
"""

import argparse
import json

import numpy as np
from engine import baseline_run, baseline_trainer

from dropout_decay.data.corpus import Corpus
from dropout_decay.data.tokens.cache import prepare_tokens
from dropout_decay.model.devices.engine import choose_engine
from dropout_decay.model.run import Run
from dropout_decay.model.training import train_runs
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.studies.config.study import load_study
from tests.support import losses_of


def baseline_losses(path, protocol, splits, runs, device):
    for run in runs:
        trainer = baseline_trainer(path, protocol, device, seed=run.seed)
        yield baseline_run(trainer, protocol, splits, run.schedule.dropout)[-1]


def product_losses(protocol, splits, runs, engine):
    losses = losses_of(train_runs(protocol, splits, runs, engine))
    return [losses[run].final for run in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("baseline")
    parser.add_argument("corpus")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    protocol = load_study("quick").protocol
    splits = prepare_tokens(
        Corpus((args.corpus,)),
        vocab_size=protocol.vocab_size,
        train_tokens=protocol.stream_token_caps[-1],
        val_tokens=protocol.val_tokens,
    ).splits
    schedules = Schedule.static(0.2, 5), Schedule("decay", (0.5, 0.4, 0.3, 0.15, 0))
    runs = [Run(schedule, seed) for seed in range(1, args.seeds + 1) for schedule in schedules]
    trainers = {
        "baseline": lambda: list(baseline_losses(args.baseline, protocol, splits, runs, engine.kind)),
        "float32": lambda: product_losses(protocol, splits, runs, choose_engine(args.device, "float32")),
        "bfloat16": lambda: product_losses(protocol, splits, runs, choose_engine(args.device, "bfloat16")),
    }
    engine = choose_engine(args.device)
    for name, train in trainers.items():
        static, decay = np.reshape(train(), (-1, 2)).T
        gains = static - decay
        figures = {"static_loss": static.mean(), "gain": gains.mean(), "gain_sd": gains.std(ddof=1)}
        print(json.dumps({"trainer": name} | {key: round(value, 4) for key, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
