"""Naming a study's winner. The best of many trials is partly the luckiest, so the leaders run again first."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from optuna.trial import FrozenTrial, TrialState

from dropout_decay.search.trials import Search, mean_losses

_FIRST_CONFIRMING_SEED = 501


class Winner(NamedTuple):
    trial: FrozenTrial
    confirmed_loss: float | None
    """Its mean over the fresh seeds, if any leaders were run again."""


def unused_seeds(count: int, first: int, taken: Collection[int]) -> list[int]:
    return list(itertools.islice((seed for seed in itertools.count(first) if seed not in taken), count))


def confirming_seeds(search: Search) -> list[int]:
    return unused_seeds(search.settings.leader_seeds, _FIRST_CONFIRMING_SEED, search.settings.seeds)


def name_winner(search: Search) -> Winner:
    settings = search.settings
    ranked = sorted(search.trials(TrialState.COMPLETE), key=lambda trial: trial.values[0])
    winner = Winner(ranked[0], None)
    if leaders := ranked[: settings.leaders]:
        finals = [mean_losses(runs)[-1] for runs in search.train(leaders, confirming_seeds(search), "confirm")]
        # Every seed counts equally, those of the search too.
        trial, loss = min(
            zip(leaders, finals, strict=True),
            key=lambda pair: pair[0].values[0] * len(settings.seeds) + pair[1] * settings.leader_seeds,
        )
        winner = Winner(trial, loss)
    search.note("winner", winner.trial.number)
    return winner
