"""Made-up runs of a known recipe, on growing and fixed corpora."""

import math

import numpy as np
import pandas as pd

from dropout_decay import Protocol
from dropout_decay.schedules.formula.terms import Formula

RECIPE = Formula(
    coefficients={"log-params": 0.05, "log-epochs": 0.2, "growth-ahead": 0.25, "intercept": -0.05},
    ceiling=0.9,
    knobs={
        "lr": {"coefficients": {"log-params": -0.5, "log-tokens": 0.15, "intercept": -2.4}},
        "cooldown": {"coefficients": {"log-growth": -0.3, "intercept": -0.2}},
        "weight_decay": {"coefficients": {"log-epochs": 0.7, "intercept": -0.8}},
    },
)
CELLS = [
    Protocol(model=model, stream_token_caps=caps, stage_steps=steps, batch_size=8, block_size=64, vocab_size=1024)
    for model, steps in (("2x4x64", 150), ("2x4x64", 500), ("4x4x128", 200))
    for caps in ([4000, 16_000, 64_000], [steps * 60 if model == "2x4x64" else 50_000] * 3)
]


def loss_above_best(schedule, stages, formula=RECIPE):
    """Unlike the fit's model: it levels off at a low decay, and a high learning rate diverges."""
    best = formula.schedule(stages, "best")
    rates = np.subtract(schedule.dropout, best.dropout) * np.linspace(0.7, 1.3, len(stages))
    lr, cooldown = math.log10((schedule.lr or 1e-3) / best.lr), math.log10(max(schedule.cooldown, 0.03) / best.cooldown)
    decays = np.sqrt(np.divide(schedule.weight_decay or 0.1, best.weight_decay)) - 1 + 0.5 * lr
    together = 0.3 * rates.mean() * decays.mean()
    return (
        2.5 * (lr > 0.6)
        + 1.5 * np.mean(rates**2)
        + 0.1 * np.mean(decays**2)
        + together
        + 0.2 * lr**2
        + 0.06 * cooldown**2
    )


def recipe_table(n_runs=30, noise=0.003, seed=0, cells=CELLS, formula=RECIPE):
    rng, rows = np.random.default_rng(seed), []
    for number, protocol in enumerate(cells):
        stages, tilt = protocol.stages, np.linspace(-1, 1, protocol.n_stages)
        best = formula.schedule(stages, "best")
        for run in range(n_runs):
            schedule = type(best)(
                "run",
                (np.add(best.dropout, rng.normal(0.04, 0.07)) + tilt * rng.normal(0, 0.06)).clip(0, 0.9),
                lr=best.lr * 10 ** rng.normal(-0.1, 0.3),
                cooldown=min(1, best.cooldown * 10 ** rng.normal(0, 0.3)),
                weight_decay=np.multiply(best.weight_decay, 10 ** rng.normal(0.1, 0.3)),
            )
            final = 4 + loss_above_best(schedule, stages, formula) + rng.normal(0, noise)
            rows += (
                {"cell": f"planted/{number}", "run": run, "seed": 1, "stage": of.number, "val_loss": final}
                | {name: getattr(of, name) for name in ("params", "unique_tokens", "sampled_tokens")}
                | {"dropout": schedule.dropout[at], "weight_decay": schedule.weight_decay[at]}
                | {"lr": schedule.lr, "cooldown": schedule.cooldown}
                for at, of in enumerate(stages)
            )
    return pd.DataFrame(rows)
