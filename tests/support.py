"""Inputs that several test files share."""

import json
import random
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from dropout_decay import Protocol
from dropout_decay.data.tokens.splitting import Splits
from dropout_decay.model.devices.engine import Engine
from dropout_decay.model.run import Losses
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.studies.commands.fit import fit_and_freeze

TINY_STUDY = """\
corpus = "first.txt"
cells = [{}, { stage_steps = 30 }, { model = "1x2x48" }]

[protocol]
model = "1x2x32"
stream_token_caps = [200, 400, 1600]
stage_steps = 20
batch_size = 4
block_size = 16
vocab_size = 300
val_tokens = 3000
lr = 1e-2
eval_batches = 8
train_eval_batches = 2
trace_eval_batches = 1
log_every = 10

[search]
trials = 8
batch = 4

[holdout]
corpora = ["second.txt"]
seeds = [11, 12, 13]
dropout_rates = [0.0, 0.1, 0.3]
selection_seeds = 1
"""
SMALL = Protocol(
    model="2x2x24",
    stream_token_caps=(300, 900),
    stage_steps=6,
    batch_size=3,
    block_size=10,
    vocab_size=263,
    val_tokens=400,
    lr=3e-3,
    eval_batches=2,
    train_eval_batches=2,
    trace_eval_batches=1,
    log_every=4,
)
FLOAT32 = Engine(device="cpu", precision="float32", kernels="host")
BFLOAT16 = FLOAT32.replace(precision="bfloat16")
# What MPS is given, on the CPU.
PORTABLE = FLOAT32.replace(kernels="portable")
TRITON = (
    Engine(device="cuda:0", precision="bfloat16", kernels="triton")
    if torch.cuda.is_available()
    else FLOAT32.replace(kernels="triton")
)


def made_up_text(seed, paragraphs=300):
    """Words with skewed frequencies, so that a model can both learn and overfit."""
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcdefghiklmnoprstu", k=rng.randint(2, 6))) for _ in range(120)]
    weights = [1 / rank for rank in range(1, 121)]
    return "\n\n".join(" ".join(rng.choices(words, weights, k=50)) + "." for _ in range(paragraphs))


def random_splits(protocol=SMALL):
    rng = np.random.default_rng(0)
    sizes = protocol.stream_token_caps[-1], protocol.val_tokens
    return Splits(*((rng.random(size) ** 3 * protocol.vocab_size).astype(np.uint16) for size in sizes))


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


PLANTED_CELLS = [
    Protocol(
        model=model, stage_steps=steps, stream_token_caps=[cap * 2**i for i in range(5)],
        batch_size=8, block_size=64, vocab_size=1024,
    )
    for model in ("2x4x64", "4x4x128")
    for steps in (100, 300)
    for cap in (3000, 12000)
]  # fmt: skip


def any_rates(rng, start):
    return rng.uniform(0, 0.7, len(start))


def planted_table(
    formula, protocols=PLANTED_CELLS, n_runs=40, noise=0.0, seed=0, scatter=0.0, difficulty=None, draw_rates=any_rates
):
    """Final loss is a quadratic about the formula's rates. Earlier losses prefer less dropout, as real ones do.

    `scatter` moves each cell's best rates off the formula: all stages together, and each on its own.
    """
    rng, rows = np.random.default_rng(seed), []
    for number, protocol in enumerate(protocols):
        stages = [replace(stage, difficulty=difficulty) for stage in protocol.stages]
        best, weights = np.array(formula.rates(stages)), np.linspace(0.3, 1, protocol.n_stages)
        if scatter:
            best += scatter * (rng.normal() + rng.normal(size=protocol.n_stages))
        for run in range(n_runs):
            rates = draw_rates(rng, PUBLISHED.rates(stages))
            final = 4 + 0.1 * number + weights @ (rates - best) ** 2 + noise * rng.normal()
            for index, stage in enumerate(stages):
                rows.append(
                    {
                        "cell": f"planted/{number}",
                        "run": run,
                        "seed": 1,
                        "stage": index + 1,
                        "params": stage.params,
                        "unique_tokens": stage.unique_tokens,
                        "sampled_tokens": stage.sampled_tokens,
                        "dropout": rates[index],
                        "val_loss": final if index + 1 == protocol.n_stages else 6 + rates[index],
                    }
                )
    return pd.DataFrame(rows).assign(**{} if difficulty is None else {"difficulty": difficulty})


def planted_coverage(folder, repeats, **design):
    """The shares of 95% intervals that hold a planted truth, and of fits that come back in its form."""
    planted = PUBLISHED.replace(coefficients={"capacity": 0.2, "repetition": 0.2, "intercept": -0.18})
    protocols = design.get("protocols", PLANTED_CELLS)
    true_rates = [rate for protocol in (*protocols, Protocol()) for rate in planted.rates(protocol.stages)]
    hits = {"coefficients": [], "rates": [], "form": []}
    for seed in range(repeats):
        planted_table(planted, noise=0.003, seed=seed, **design).to_parquet(folder / "planted.parquet")
        summary = fit_and_freeze([folder / "planted.parquet"], folder / "planted.json").summary
        coefficients = [(of, planted.coefficients.get(name, 0)) for name, of in summary.coefficients.items()]
        rates = zip((of for cell in summary.rates for of in cell.rates), true_rates, strict=True)
        hits["coefficients"] += [of.low <= truth <= of.high for of, truth in coefficients]
        hits["rates"] += [of.low <= truth <= of.high for of, truth in rates]
        hits["form"].append(summary.coefficients.keys() == planted.coefficients.keys())
    return {name: float(np.mean(values)) for name, values in hits.items()}


def losses_of(stacks):
    """Each run's losses, from the stages that the trainer yields."""
    by_run = {}
    for end in (end for stack in stacks for end in stack):
        by_run.setdefault(end.run, {})[end.stage] = end.losses
    return {run: Losses.join(list(stages.values())) for run, stages in by_run.items()}
