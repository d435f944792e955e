"""Dropout schedules and the expanding prefix, for the Hugging Face Trainer."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

from dropout_decay.schedules.timeline import Counts, Timeline
from dropout_decay.schedules.training.callback import LOG_KEY, SchedulingCallback, needing_extra
from dropout_decay.schedules.training.sampler import ExpandingPrefixSampler

with needing_extra("transformers"):
    from transformers import Trainer, TrainerCallback, TrainerState
    from transformers.trainer_callback import CallbackHandler

__all__ = ["DropoutCallback", "ExpandingPrefixTrainer"]
_STATE_KEY = "dropout_decay_stream"


class DropoutCallback(SchedulingCallback, TrainerCallback):
    """Takes `DropoutScheduler`'s arguments, without the model and optimizer. Logs `dropout` beside the loss."""

    _rate: float | None = None
    _state: TrainerState | None = None
    _prefixes: Timeline | None = None

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if saved := _saved_states(state).get(_STATE_KEY):
            self._reported = saved["unique_tokens"]
        self._start(kwargs["model"])
        if self._prefixes:
            self.check_follows(self._prefixes)
        self._seek(state.global_step)
        self._state = state
        self._save_stream()
        self._run_before_loggers()

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._rate = self._seek(state.global_step)

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"] and self._rate is not None:
            kwargs["logs"][LOG_KEY] = state.log_history[-1][LOG_KEY] = self._rate

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        # The next run starts its stream afresh, or from its checkpoint.
        self._reported = self._state = None

    def report(self, unique_tokens: int) -> None:
        super().report(unique_tokens)
        self._save_stream()

    def _save_stream(self) -> None:
        # Not as an `ExportableState`, which the Trainer restores only on request, and by building another callback.
        if self._state and self._reported:
            _saved_states(self._state)[_STATE_KEY] = {"unique_tokens": self._reported}

    def _run_before_loggers(self) -> None:
        """TensorBoard's, W&B's and the other loggers' callbacks come before a user's, and would miss the rate.

        A callback is not handed the list, and no hook runs between a log's making and its sending, so the list is
        found in the caller.
        """
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
            frame = frame.f_back
        if frame:
            handler = frame.f_locals["self"]
            # A new list, since the caller is looping over the old one.
            handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)
        else:
            warnings.warn(f"This Trainer's loggers may miss {LOG_KEY!r}, though its log_history has it.", stacklevel=2)


def _saved_states(state: Any) -> dict[str, Any]:
    states: dict[str, Any] = state.stateful_callbacks
    return states


class ExpandingPrefixTrainer(Trainer):
    """A Trainer whose stage i draws from the first `prefix_sizes[i]` examples of its training set.

    It trains each stage once, whatever `num_train_epochs` is. `max_steps` cuts the run short, or lengthens the last
    stage.
    """

    def __init__(self, *args: Any, prefix_sizes: Iterable[int], stage_steps: Counts, **kwargs: Any) -> None:
        self._prefix_sizes = list(prefix_sizes)
        self._timeline = Timeline(stage_steps, len(self._prefix_sizes))
        super().__init__(*args, **kwargs)
        if self.args.max_steps <= 0:
            self.args.max_steps = self._timeline.n_steps
        self._get_train_sampler()

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, DropoutCallback):
                callback._prefixes = self._timeline
        *earlier, last = self._timeline.lengths
        sampler = ExpandingPrefixSampler(
            self._prefix_sizes,
            stage_steps=[*earlier, last + max(self.args.max_steps - self._timeline.n_steps, 0)],
            batch_size=self.get_total_train_batch_size(self.args),
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
            # Accelerate deals the batches out to the processes.
            num_replicas=1,
            rank=0,
        )
        sampler.check_fits(self.train_dataset if train_dataset is None else train_dataset)
        return sampler
