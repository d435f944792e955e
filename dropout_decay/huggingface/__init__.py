"""Schedules for the Hugging Face Trainer: following one, and searching for one."""

from typing import TYPE_CHECKING

from dropout_decay.schedules.training.callback import needing_extra

with needing_extra("transformers"):
    import transformers  # noqa: F401

from dropout_decay.huggingface.trainer import DropoutCallback, ExpandingPrefixTrainer

if TYPE_CHECKING:
    from dropout_decay.huggingface.tuning import tune

__all__ = ["DropoutCallback", "ExpandingPrefixTrainer", "tune"]


def __getattr__(name: str) -> object:
    # It needs Optuna and the report, for which a run that only follows a schedule should not wait.
    if name != "tune":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dropout_decay.huggingface.tuning import tune

    return tune
