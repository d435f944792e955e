"""How much text each stage trains on, for the size of its prefix and of the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from dropout_decay.schedules.schedule import Stage

# Hoffmann et al. (2022): about the best use of a budget of compute, on text that is seen once.
CHINCHILLA_TOKENS_PER_PARAM = 20


@dataclass(frozen=True)
class StageBudget:
    stage: int
    unique_tokens: int
    sampled_tokens: int
    """By the stage's end."""
    passes: float
    """Over the stage's prefix, during that stage."""
    repetition: float
    """`sampled_tokens / unique_tokens`, as a formula takes it."""
    unique_tokens_per_param: float
    tokens_per_param: float
    """Sampled, by the stage's end."""
    share_of_chinchilla: float


# For each field, the heading and format that it has in a table.
BUDGET_COLUMNS = {
    "stage": "d",
    "unique tokens": ",d",
    "sampled so far": ",d",
    "passes in stage": ",.1f",
    "sampled/unique": ",.1f",
    "unique/param": ",.3f",
    "tokens/param": ",.2f",
    f"of Chinchilla's {CHINCHILLA_TOKENS_PER_PARAM}": ",.1%",
}


def stage_budgets(stages: Sequence[Stage]) -> list[StageBudget]:
    before = [0, *(stage.sampled_tokens for stage in stages)]
    return [
        StageBudget(
            stage=stage.number,
            unique_tokens=stage.unique_tokens,
            sampled_tokens=stage.sampled_tokens,
            passes=(stage.sampled_tokens - sampled_before) / stage.unique_tokens,
            repetition=stage.sampled_tokens / stage.unique_tokens,
            unique_tokens_per_param=stage.unique_tokens / stage.params,
            tokens_per_param=stage.sampled_tokens / stage.params,
            share_of_chinchilla=stage.sampled_tokens / stage.params / CHINCHILLA_TOKENS_PER_PARAM,
        )
        for stage, sampled_before in zip(stages, before, strict=False)
    ]
