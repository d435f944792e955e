"""The scheduler's hold on optimizers: watching their steps, and setting a schedule's other knobs."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.knobs import KNOBS, Step
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.schedules.timeline import Timeline
from dropout_decay.schedules.training.discovery import Holder, listed
from dropout_decay.schedules.training.plan import optimizer_knobs


class OptimizerLink:
    def __init__(self, optimizer: Optimizer) -> None:
        # Accelerate and Lightning wrap the one that steps.
        self.optimizer: Optimizer = getattr(optimizer, "optimizer", optimizer)
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
        self._new_steps = 0
        self._knobs: list[str] = []
        self._place: tuple[Schedule, Timeline, int]
        self.scheduled_lr: float | None = None

    @property
    def own_peak_lr(self) -> float:
        return max(float(group.get("initial_lr", group.get("lr", 0))) for group in self.optimizer.param_groups)

    def check(self, schedule: Schedule, *, needs_adamw: bool) -> None:
        self._knobs = list(dict.fromkeys(KNOBS[knob].modifies or knob for knob in optimizer_knobs(schedule)))
        kind, groups = type(self.optimizer).__name__, self.optimizer.param_groups
        for name in self._knobs:
            if not all(name in group for group in groups):
                raise InputError(
                    f"{kind} has no {name.replace('_', ' ')} to schedule. Use one that has, such as AdamW."
                )
        is_adamw = re.search("adamw|fusedadam", kind.lower()) or all(of.get("decoupled_weight_decay") for of in groups)
        if needs_adamw and self._knobs and not is_adamw:
            raise InputError(
                f"This recipe's learning rate and weight decay are for AdamW, and would mean something else to {kind}. "
                "Use AdamW, or search a schedule for your optimizer with tune or an OwnCell."
            )

    def attach(self) -> None:
        hooks: Any = self.optimizer._optimizer_step_pre_hooks
        # An earlier scheduler of this optimizer has been replaced.
        for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), OptimizerLink)]:
            del hooks[key]
        self._hooks = [
            self.optimizer.register_step_pre_hook(self._set_groups),
            self.optimizer.register_step_post_hook(self._count_step),
        ]
        # First, so that the user's hooks see the values that the step will use.
        hooks.move_to_end(self._hooks[0].id, last=False)

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for group in self.optimizer.param_groups:
            for name in self._knobs:
                _write(group, name, group.get(f"initial_{name}", group[name]))

    def _count_step(self, *_: Any) -> None:
        self._new_steps += 1

    def take_new_steps(self) -> int:
        steps, self._new_steps = self._new_steps, 0
        return steps

    def apply(self, schedule: Schedule, timeline: Timeline, step: int) -> None:
        if self._knobs:
            self._place = schedule, timeline, step
            self._set_groups()

    def _set_groups(self, *_: Any) -> None:
        """Again before each step, since another scheduler or a loaded checkpoint may have written to them meanwhile.

        First values are kept in the groups, as torch's schedulers do, so that they survive a checkpoint.
        """
        if not self._knobs or torch.compiler.is_compiling():
            return
        schedule, timeline, step = self._place
        stage, last = timeline.stage_at(step), min(step, timeline.n_steps - 1)
        length = timeline.length(stage)
        here = Step(stage, length, last + 0.5 - (timeline.end(stage) - length), (last + 0.5) / timeline.n_steps)
        groups = self.optimizer.param_groups
        for name in self._knobs:
            firsts = [group.setdefault(f"initial_{name}", float(group[name])) for group in groups]
            value = KNOBS[name].at_step(schedule, here, highest := max(firsts))
            if name == "lr":
                self.scheduled_lr = value
            if not highest:
                # The Trainer keeps biases and norms in a group apart, even where it decays nothing.
                has_matrices = [any(weight.ndim > 1 for weight in group["params"]) for group in groups]
                shares = has_matrices if any(has_matrices) and name == "weight_decay" else [True] * len(groups)
            else:
                # Groups keep their ratios on a log scale. Elsewhere one at 0 beside others was exempted on purpose.
                shares = [first / highest if KNOBS[name].is_log_scaled else bool(first) for first in firsts]
            for group, share in zip(groups, shares, strict=True):
                _write(group, name, value * share)


def _write(group: dict[str, Any], name: str, value: float) -> None:
    # A captured or compiled optimizer keeps its rate in a tensor.
    group[name] = group[name].fill_(value) if hasattr(group[name], "fill_") else value


class ModeCheck:
    """Refuses an optimizer step that leaves dropout idle. It sees every optimizer, so the user need name none."""

    def __init__(
        self, model: nn.Module, holders: Sequence[Holder], own: Optimizer | None, after_step: Callable[[], None]
    ) -> None:
        self._model, self._after_step = model, after_step
        self._names = {holder.module: holder.name for holder in holders}
        self._trains_model: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary({own: True} if own else {})
        self._frozen: list[nn.Module] = []
        # An earlier scheduler of these modules has been replaced.
        _checks.difference_update([check for check in _checks if check._names.keys() & self._names.keys()])
        _checks.add(self)
        _watch_optimizers()

    def stop(self) -> None:
        _checks.discard(self)

    def see_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._trains_model:
            weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
            self._trains_model[optimizer] = not weights.isdisjoint(map(id, self._model.parameters()))
        if not self._trains_model[optimizer]:
            return
        self._after_step()
        idle = [module for module in self._names if not module.training]
        if idle != self._frozen:
            # A frozen part beside one that trains, such as a teacher, is in eval mode on purpose.
            exempt = _frozen_in_eval_mode(self._model) if len(idle) < len(self._names) else set()
            if names := [self._names[module] for module in idle if module not in exempt]:
                raise InputError(
                    f"The optimizer took a step while {listed(names)} {'was' if len(names) == 1 else 'were'} in eval "
                    "mode, where nothing is dropped. Call model.train() before training and after each evaluation: "
                    "from_pretrained returns a model in eval mode, and Lightning leaves it so. If a part is in eval "
                    "mode on purpose, exclude it. If the schedule is over, call scheduler.remove()."
                )
            self._frozen = idle


def _frozen_in_eval_mode(module: nn.Module) -> set[nn.Module]:
    if module.training:
        return set().union(*map(_frozen_in_eval_mode, module.children()))
    weights = list(module.parameters())
    return set(module.modules()) if weights and not any(weight.requires_grad for weight in weights) else set()


_checks: WeakSet[ModeCheck] = WeakSet()


def _after_any_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for check in list(_checks):
            check.see_step(optimizer)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_any_step)
