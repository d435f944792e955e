"""Dropout schedules and the expanding prefix, for the Hugging Face Trainer."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_callback import CallbackHandler

from dropout_decay.schedules.timeline import Counts, Timeline
from dropout_decay.schedules.training.callback import LOG_KEY, Prefixes, SchedulingCallback, TrainerFacts
from dropout_decay.schedules.training.sampler import ExpandingPrefixSampler

_STATE_KEY = "dropout_decay_stream"


class DropoutCallback(SchedulingCallback, TrainerCallback):
    """Takes `DropoutScheduler`'s arguments, without the model and optimizer, and works out the sizes that are left out.

    It logs `dropout` beside the loss. A schedule's learning rate takes the place of the Trainer's, in the log too.
    """

    _to_log: dict[str, float] | None = None
    _state: TrainerState | None = None
    _prefixes: Prefixes | None = None

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        resumed = _saved_states(state).get(_STATE_KEY)
        if resumed is None and any(LOG_KEY in line for line in state.log_history):
            resumed = {}  # 0.1.0 saved nothing but a stream's size
        loader, batch_size = kwargs["train_dataloader"], state.train_batch_size or args.train_batch_size
        # Accelerate knows whether the processes share a batch, or each take their own.
        n_shares = max(1, (getattr(loader, "total_batch_size", None) or batch_size * args.world_size) // batch_size)
        facts = TrainerFacts(
            model=kwargs["model"],
            optimizers=[kwargs["optimizer"]],
            n_steps=state.max_steps,
            loader=loader,
            batch_size=batch_size,
            batches_per_step=args.gradient_accumulation_steps * n_shares,
            prefixes=self._prefixes,
        )
        self._start(facts, resumed)
        self._seek(state.global_step)
        self._state = state
        self._save()
        self._run_before_loggers()
        if self._unchecked_batches_per_step and not args.torch_compile:
            self._hook = facts.model.register_forward_pre_hook(self._see_batch, with_kwargs=True)

    def _see_batch(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """A callback is not shown the batches."""
        if model.training and not torch.compiler.is_compiling():
            self._hook.remove()
            self._check_first_batch(kwargs or args)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._to_log = self._seek(state.global_step)

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"] and self._to_log:
            kwargs["logs"].update(self._to_log)
            state.log_history[-1].update(self._to_log)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        # The next run starts its stream afresh, or from its checkpoint.
        self._reported = self._state = None

    def report(self, unique_tokens: int) -> None:
        super().report(unique_tokens)
        self._save()

    def _save(self) -> None:
        # Not as an `ExportableState`, which the Trainer restores only on request, and by building another callback.
        if self._state:
            _saved_states(self._state)[_STATE_KEY] = self._state_to_save()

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
                callback._prefixes = Prefixes(self._prefix_sizes, self._timeline)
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
