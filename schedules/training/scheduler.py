"""A dropout scheduler for any PyTorch model."""

import math
import warnings
from collections.abc import Mapping
from functools import cached_property
from statistics import fmean
from typing import Any

lazy from torch import nn
lazy from torch.optim import Optimizer

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.formula.frozen import FrozenFormula
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.schedules.timeline import Counts, whole
from dropout_decay.schedules.training.plan import Plan, ScheduleSource, opened, optimizer_knobs
lazy from dropout_decay.schedules.training.discovery import count_params, listed, sign_of_fine_tuning
lazy from dropout_decay.schedules.training.optimizer_link import ModeCheck, OptimizerLink
lazy from dropout_decay.schedules.training.setter import RateSetter, check_memory_budget
lazy from dropout_decay.schedules.training.sites import Controlled, Patterns

STATE_VERSION = 2
# Up to this many, a compiled model gets a graph for each.
_FEW_RATES = 8


class DropoutScheduler:
    """Sets a model's dropout rates as training goes. The first applies at once, and the last holds past the end.

        scheduler = DropoutScheduler(model, [0.3, 0.2, 0.0], stage_steps=1000)
        for batch in loader:
            ...
            optimizer.step()
            scheduler.step()

    Args:
        schedule: A rate for each stage, a `Schedule`, a `Family`, or a formula: its object, file, output folder
            or shipped name.
        stage_steps: Optimizer steps in every stage, or in each.
        unique_tokens: For a formula, each stage's prefix. One number is the size so far of a stream: see `report`.
        tokens_per_step: For a formula, the tokens in one optimizer step, over all ranks and accumulated batches.
        params: For a formula, in place of the count of parameters that train.
        difficulty: The corpus's, for a formula with that term.
        values: A family's parameters.
        include, exclude: Shell-style patterns over the names in `controlled`, or over the modules that hold them.
        sites: Patterns, each with "embedding", "attention" or "residual", where names do not tell the site.
        add_sites: Whether a transformer gets dropout at the sites where it has none. By default it does, except
            under a list of rates. Or patterns for the modules that are to get it, each with its site.
        from_scratch: Lets a formula drive a model that is pretrained or mostly frozen, as when a run from scratch
            is resumed.
        optimizer: With it, `step` counts this optimizer's steps however often it is called, and a `Schedule`'s
            learning rate and weight decay are applied.
    """

    def __init__(
        self,
        model: nn.Module,
        schedule: ScheduleSource,
        stage_steps: Counts,
        *,
        unique_tokens: Counts | None = None,
        tokens_per_step: int | None = None,
        params: int | None = None,
        difficulty: float | None = None,
        values: Mapping[str, float] | None = None,
        include: Patterns | None = None,
        exclude: Patterns = (),
        sites: Mapping[str, str] | None = None,
        add_sites: bool | Mapping[str, str] | None = None,
        from_scratch: bool = False,
        optimizer: Optimizer | None = None,
    ) -> None:
        # These import torch, which `import dropout_decay` must not.
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        self._model, self._given_params = model, None if params is None else whole("params", params)
        self._optimizer = None if optimizer is None else OptimizerLink(optimizer)
        source = opened(schedule)
        if isinstance(source, FrozenFormula) and not from_scratch and (sign := sign_of_fine_tuning(model)):
            raise InputError(
                f"This model {sign}, and a formula that was fitted on training from scratch would harm its "
                "fine-tuning. Search a schedule for it with dropout_decay.huggingface.tune, or with an OwnCell. If you "
                "are resuming a run from scratch, or the formula was fitted on such a model, pass from_scratch=True."
            )
        self._plan = Plan(
            source,
            stage_steps=stage_steps,
            count_params=self._count_params,
            unique_tokens=unique_tokens,
            tokens_per_step=tokens_per_step,
            difficulty=difficulty,
            values=values,
            own_lr=self._optimizer.own_peak_lr if self._optimizer else None,
        )
        if self._optimizer:
            self._optimizer.check(self.schedule, needs_adamw=isinstance(source, FrozenFormula))
        elif knobs := optimizer_knobs(self.schedule):
            raise InputError(
                f"{self.schedule.name} also sets {', '.join(knobs)}. Pass optimizer, so that they are applied. If your "
                "trainer applies them, pass Schedule(s.name, s.dropout, s.ramp, s.sites) in place of the schedule s."
            )
        if add_sites is None:
            add_sites = not isinstance(source, list)
        self._controlled = Controlled(model, include, exclude, sites or {}, add_sites)
        unknown = [name for name, site in self.sites.items() if site is None]
        if unknown and len(set(self.schedule.sites)) > 1:
            raise InputError(
                f"{self.schedule.name} gives each site its own rate, but the site of {listed(unknown)} cannot be told "
                f"from the name. Pass sites, such as {{{unknown[0]!r}: 'residual'}}, or exclude it."
            )
        check_memory_budget()
        self._controlled.attach()
        if self._optimizer:
            self._optimizer.attach()
        self._is_removed = False
        self._take_control(0)

    def step(self) -> None:
        """Call after each optimizer step. Given `optimizer`, further calls in between do nothing."""
        self._move_to(self._step + (self._optimizer.take_new_steps() if self._optimizer else 1))

    def seek(self, step: int) -> None:
        """Go to where `step` optimizer steps have been taken."""
        self._move_to(whole("step", step, least=0))
        if self._optimizer:
            self._optimizer.take_new_steps()

    def report(self, unique_tokens: int) -> None:
        """Give a stream's size so far, the same on every rank. The rate changes at once."""
        self._plan.resize_stream(unique_tokens, self._step)
        self._move_to(self._step)

    def remove(self) -> None:
        """Take out the added dropout, and give the model and the optimizer their own settings back."""
        if not self._is_removed:
            self._is_removed = True
            self._release()
            if self._optimizer:
                self._optimizer.detach()

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": STATE_VERSION,
            "step": self._step,
            "stream_size": self.stream_size,
            "last_rates": self._last_rates(self._step),
            "added_sites": self._controlled.n_added,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The schedule is not in the state: build the scheduler as before. Stages may be added to its end."""
        if isinstance(state, Mapping) and state.get("format_version") == 1:
            state = {**state, "format_version": STATE_VERSION, "added_sites": None}
        is_ours = isinstance(state, Mapping) and state.keys() == self.state_dict().keys()
        if not is_ours or state["format_version"] != STATE_VERSION:
            raise InputError("This is not the state of this version's DropoutScheduler. To go on, call seek(step).")
        step, own_size = whole("step", state["step"], least=0), self.stream_size
        is_alike = bool(own_size) == bool(state["stream_size"])
        if is_alike and own_size:
            self._plan.resize_stream(state["stream_size"], step)
        if not (is_alike and all(map(math.isclose, self._last_rates(step), state["last_rates"], strict=False))):
            if own_size:
                self.report(own_size)
            raise InputError(
                f"The state was saved under another schedule, stage_steps or model: they disagree at step {step}. "
                f"Build the scheduler as before, or call seek({step}) to change schedule on purpose."
            )
        self.keep_sites_of(state["added_sites"])
        self.seek(step)

    def keep_sites_of(self, n_added: int | None) -> None:
        """Go on as a resumed run began: with this many added sites, or None if it began before any were added."""
        if not n_added and self._controlled.n_added:
            warnings.warn(
                "This run began with the model's own dropout alone, so it goes on without the added sites. Pass "
                "add_sites=False to say so yourself.",
                stacklevel=3,
            )
            self._release()
            self._take_control(self._step)
        elif n_added and n_added != self._controlled.n_added:
            raise InputError(
                f"This run began with dropout added at {n_added} places, and now has it at {self._controlled.n_added}. "
                "Give the model, add_sites, include and exclude as before."
            )

    @property
    def rate(self) -> float:
        """For the coming step. If the sites differ, this is their mean."""
        return self._rates[0] if len(set(self._rates)) == 1 else fmean(self._rates)

    @property
    def learning_rate(self) -> float | None:
        """For the coming step, in the optimizer's fastest group. None unless the schedule sets it."""
        return self._optimizer.scheduled_lr if self._optimizer else None

    @property
    def learning_rate_note(self) -> str | None:
        """Why the optimizer's own peak learning rate stands in place of a recipe's, if it does."""
        return self._plan.lr_note

    @property
    def steps_taken(self) -> int:
        return self._step

    @property
    def stage(self) -> int:
        """Of the coming step, from 1."""
        return self._plan.timeline.stage_at(self._step) + 1

    @property
    def schedule(self) -> Schedule:
        """Each stage's mean rate, and the other knobs. On a stream it holds the present stage alone."""
        return self._plan.schedule

    @property
    def stream_size(self) -> int | None:
        """As last reported, or None if the schedule was fixed in advance."""
        return self._plan.stream_size

    @property
    def controlled(self) -> dict[str, float]:
        """Each rate that it sets, by name, as the model now has it."""
        return {holder.name: float(holder.get()) for holder in self._controlled.holders}

    @property
    def sites(self) -> dict[str, str | None]:
        """The site of each name in `controlled`, where it can be told."""
        return dict(self._controlled.sites)

    @cached_property
    def params(self) -> int:
        """The parameter count that a formula uses."""
        return self._given_params or count_params(self._model)

    def __repr__(self) -> str:
        where = f"step={self._step}, stage={self.stage}, rate={self.rate:.4g}"
        return f"DropoutScheduler({where}, controlling {len(self._controlled.holders)} rates)"

    def _count_params(self) -> int:
        return self.params

    def _last_rates(self, step: int) -> list[float]:
        rates = list(self._plan.rates_at(max(step - 1, 0)))
        # Brings a stream's `schedule` back to the present stage.
        self._plan.rates_at(self._step)
        return rates

    def _take_control(self, step: int) -> None:
        has_many_rates = self.schedule.ramp or self._plan.stream_size or len(set(self.schedule.dropout)) > _FEW_RATES
        self._setter = RateSetter(self._controlled.by_site(), has_many_rates=bool(has_many_rates))
        own = self._optimizer.optimizer if self._optimizer else None
        self._mode_check = ModeCheck(self._model, self._controlled.holders, own, self._setter.stop_watching)
        self._move_to(step)

    def _release(self) -> None:
        self._mode_check.stop()
        self._setter.restore()
        self._controlled.detach()

    def _move_to(self, step: int) -> None:
        if self._is_removed:
            raise InputError("This scheduler has been removed from its model. Build another.")
        self._step = self._controlled.clock.step = step
        self._rates = self._plan.rates_at(step)
        self._setter.set(self._rates)
        if self._optimizer:
            self._optimizer.apply(self.schedule, self._plan.timeline, step)
