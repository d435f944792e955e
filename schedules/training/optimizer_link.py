"""The scheduler's hold on an optimizer: counting its steps, and setting a schedule's other knobs."""

from typing import Any

from torch.optim import Optimizer

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.knobs import KNOBS, Step
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.schedules.timeline import Timeline


def optimizer_knobs(schedule: Schedule) -> list[str]:
    """Whatever does not act on dropout is a setting of the optimizer's groups, under its own name."""
    return [name for name, _ in schedule.others if KNOBS[name].modifies != "dropout"]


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
        stage, last = timeline.stage_at(step), min(step, timeline.n_steps - 1)
        length = timeline.length(stage)
        here = Step(stage, length, last + 0.5 - (timeline.end(stage) - length), (last + 0.5) / timeline.n_steps)
        groups = self._optimizer.param_groups
        for name in dict.fromkeys(KNOBS[knob].modifies or knob for knob in optimizer_knobs(schedule)):
            if not all(name in group for group in groups):
                kind = type(self._optimizer).__name__
                raise InputError(
                    f"{kind} has no {name.replace('_', ' ')} to schedule. Use one that has, such as AdamW."
                )
            firsts = [group.setdefault(f"initial_{name}", float(group[name])) for group in groups]
            value = KNOBS[name].at_step(schedule, here, highest := max(firsts))
            for group, first in zip(groups, firsts, strict=True):
                # Groups keep their ratios on a log scale. Elsewhere one at 0 beside others was exempted on purpose.
                own = value * (1 if not highest else first / highest if KNOBS[name].is_log_scaled else bool(first))
                # A captured or compiled optimizer keeps its rate in a tensor.
                group[name] = group[name].fill_(own) if hasattr(group[name], "fill_") else own
