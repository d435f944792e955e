"""What optuna-dashboard shows beyond its own views. All of it is in the storage, so the dashboard needs no flag."""

import heapq
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial, TrialState
from optuna_dashboard import get_note, save_note, save_plotly_graph_object

from dropout_decay.base import markdown
from dropout_decay.base.palette import GREY, line_style
from dropout_decay.schedules.knobs import KNOBS
from dropout_decay.schedules.schedule import Stage

# Saving a note reads all the others, and the dashboard scans them all for each one that it serves.
# So past this many trials, only one that takes the lead has a note.
NOTED_TRIALS = 100
_N_LEADERS = 5
_BAR_WIDTH = 10


class _Figure(NamedTuple):
    """All that the dashboard asks of a figure. plotly's own class would store a 7 kB theme with it."""

    data: list[dict[str, Any]]
    layout: dict[str, Any]

    def to_json(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))


def _code(value: object) -> str:
    return markdown.code(value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False))


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The dashboard leaves no space between columns."""
    spaced, *body = ([f"{cell}&emsp;" for cell in row] for row in (headings, *rows))
    return markdown.table(spaced, body)


def _settings_table(settings: Mapping[str, object]) -> str:
    rows = []
    for name, value in settings.items():
        given = {key: of for key, of in value.items() if of is not None} if isinstance(value, Mapping) else value
        if given not in (None, {}):
            rows.append([_code(name), _code(given)])
    return _table(["setting", "value"], rows)


def describe_study(
    study: optuna.Study, cells: Mapping[str, Mapping[str, object]], settings: Mapping[str, object]
) -> None:
    """Write the study's note, unless it has one: a reader may have added to it."""
    if get_note(study):
        return
    protocols = list(cells.values())
    fields = dict.fromkeys(name for protocol in protocols for name in protocol)
    shared = {name: protocols[0].get(name) for name in fields}
    varied = [name for name in fields if any(protocol.get(name) != shared[name] for protocol in protocols)]
    by_cell = [[_code(cell), *(_code(protocol.get(name)) for name in varied)] for cell, protocol in cells.items()]
    parts = [
        "### Trials\n",
        "A trial is a dropout schedule. Its value is the final validation loss in nats, averaged over the seeds and "
        "cells, and its intermediate values are the losses after each stage. Early losses mislead: the best schedule "
        "is often the worst after the first stage.\n",
        "The best trial owes its place partly to noise. The study's `winner` attribute is the trial that won "
        "once the leaders had run again on fresh seeds.\n",
        "### Protocol\n",
        _table(["cell", *map(_code, varied)], by_cell),
        _settings_table({name: value for name, value in shared.items() if name not in varied}),
        "### Search\n",
        _settings_table(settings),
    ]
    save_note(study, "\n".join(parts))


def _loss(value: float) -> str:
    return "-" if math.isnan(value) else "diverged" if math.isinf(value) else f"{value:.4f}"


def _bar(share: float) -> str:
    whole, eighths = divmod(round(8 * _BAR_WIDTH * share), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _trial_note(trial: FrozenTrial, stages: Sequence[Stage]) -> str:
    knobs = {name: value for name, value in trial.user_attrs.items() if name in KNOBS}
    train = [math.inf if loss is None else loss for loss in trial.user_attrs.get("train_loss", [])]
    # A pruned trial has fewer losses than stages.
    val = [trial.intermediate_values.get(stage.number, math.nan) for stage in stages]
    rows = [
        [str(stage.number), f"{stage.unique_tokens:,}", f"{rate:.3f} {_bar(rate)}", *map(_loss, losses)]
        for stage, rate, *losses in zip(stages, knobs.pop("dropout"), val, train + [math.nan] * len(val), strict=False)
    ]
    note = _table(["stage", "unique tokens", "dropout", "validation loss", "training loss"], rows)
    return f"{note}\n{_settings_table(knobs)}" if knobs else note


def _takes_the_lead(trial: optuna.Trial, loss: float) -> bool:
    try:
        return loss < trial.study.best_value
    except ValueError:  # no trial is complete
        return False


def describe_trial(stored: optuna.Trial, finished: FrozenTrial, stages: Sequence[Stage]) -> None:
    """Tabulate its rates and both of its losses, by stage."""
    is_complete = finished.state == TrialState.COMPLETE
    if stored.number < NOTED_TRIALS or (is_complete and _takes_the_lead(stored, finished.values[0])):
        save_note(stored, _trial_note(finished, stages))


def draw_leaders(study: optuna.Study) -> None:
    """Replace the figure of the best schedules so far."""
    complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    usable = (trial for trial in complete if math.isfinite(trial.values[0]) and "dropout" in trial.user_attrs)
    leaders = heapq.nsmallest(_N_LEADERS, usable, key=lambda trial: trial.values[0])
    if not leaders:
        return
    lines = [
        {
            "name": f"trial {trial.number}: {trial.values[0]:.4f}",
            "x0": 1,
            "y": [round(rate, 4) for rate in trial.user_attrs["dropout"]],
            **line_style(rank),
        }
        for rank, trial in enumerate(leaders)
    ]
    # Grey on nothing suits the dashboard's light theme and its dark one.
    axis = {"gridcolor": "#8884", "zeroline": False}
    layout = {
        "title": {"text": "Leading schedules, and their final loss"},
        "xaxis": {**axis, "title": {"text": "Stage"}, "dtick": math.ceil(len(leaders[0].user_attrs["dropout"]) / 10)},
        "yaxis": {**axis, "title": {"text": "Mean dropout rate"}, "rangemode": "tozero"},
        "font": {"color": GREY},
        "paper_bgcolor": "#0000",
        "plot_bgcolor": "#0000",
        "margin": {"l": 60, "r": 10, "t": 50, "b": 50},
    }
    save_plotly_graph_object(study, _Figure(lines, layout), graph_object_id="leading-schedules")
