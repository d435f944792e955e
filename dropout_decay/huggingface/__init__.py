"""Schedules for the Hugging Face Trainer: following one, and searching for one."""

from dropout_decay.schedules.training.callback import needing_extra

with needing_extra("transformers"):
    import transformers  # noqa: F401

from dropout_decay.huggingface.trainer import DropoutCallback, ExpandingPrefixTrainer
lazy from dropout_decay.huggingface.tuning import tune

__all__ = ["DropoutCallback", "ExpandingPrefixTrainer", "tune"]
