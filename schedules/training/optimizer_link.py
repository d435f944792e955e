"""The scheduler's hold on an optimizer: counting its steps, and setting a schedule's other knobs."""

from typing import Any

from torch.optim import Optimizer

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.schedules.steps import share_of_peak_lr
from dropout_decay.schedules.training.timeline import Timeline


def optimizer_knobs(schedule: Schedule) -> list[str]:
    return [knob for knob in schedule.definition() if knob in ("lr", "warmup", "cooldown", "weight_decay")]


class OptimizerLink:
    def __init__(self, optimizer: Optimizer) -> None:
        # Accelerate and Lightning wrap the one that steps.
        self._optimizer = getattr(optimizer, "optimizer", optimizer)
        if not isinstance(self._optimizer, Optimizer):
            raise InputError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
        self._new_steps = 0
        self._optimizer.register_step_post_hook(self._count_step)

    def _count_step(self, *_: Any) -> None:
        self._new_steps += 1

    def take_new_steps(self) -> int:
        steps, self._new_steps = self._new_steps, 0
        return steps

    def apply(self, schedule: Schedule, timeline: Timeline, step: int) -> None:
        """First values are kept in the groups, as torch's schedulers do, so that they survive a checkpoint."""
        groups = self._optimizer.param_groups
        if schedule.lr or schedule.warmup or schedule.cooldown:
            highest = max(group.setdefault("initial_lr", float(group["lr"])) for group in groups)
            share = share_of_peak_lr(schedule, (min(step, timeline.n_steps - 1) + 0.5) / timeline.n_steps)
            for group in groups:
                lr = (schedule.lr or highest) * share * (group["initial_lr"] / highest if highest else 1)
                # A captured or compiled optimizer keeps its rate in a tensor.
                group["lr"] = group["lr"].fill_(lr) if hasattr(group["lr"], "fill_") else lr
        if schedule.weight_decay:
            if not all("weight_decay" in group for group in groups):
                raise InputError(f"{type(self._optimizer).__name__} has no weight decay to schedule. Use AdamW.")
            decayed = [group for group in groups if group.setdefault("initial_weight_decay", group["weight_decay"])]
            # A group with none, beside others with some, was exempted on purpose.
            for group in decayed or groups:
                group["weight_decay"] = schedule.weight_decay[timeline.stage_at(step)]
