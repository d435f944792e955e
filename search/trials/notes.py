"""What optuna-dashboard shows beyond its own views. All of it is in the storage, so the dashboard needs no flag."""

import heapq
import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial, TrialState
from optuna_dashboard import get_note, save_note, save_plotly_graph_object

from dropout_decay.base import markdown
from dropout_decay.base.palette import GREY, line_style
from dropout_decay.schedules.knobs import KNOBS
from dropout_decay.search.runs.rows import search_name
from dropout_decay.search.trials.curves import Curves, as_text

# Saving a note reads all the others, and the dashboard scans them all for each one that it serves.
# So past this many trials, only one that takes the lead has a note.
NOTED_TRIALS = 100
_N_LEADERS = 5
_BAR_WIDTH = 10
# What `note_with_winner` writes. A reader's words before and after it are not ours to remove.
_WINNER = re.compile(r"\*\*Trial \d+ won\.\*\* .*?the report's winner\.\n{0,2}")


class _Figure(NamedTuple):
    """All that the dashboard asks of a figure. plotly's own class would store a 7 kB theme with it."""

    data: list[dict[str, Any]]
    layout: dict[str, Any]

    def to_json(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))


def _code(value: object) -> str:
    return markdown.code(value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False))


def _heading(name: str) -> str:
    """Outside a table, a bar needs no escape."""
    return "#### " + _code(name).replace("\\|", "|") + "\n"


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


def _is_control(study: optuna.Study) -> bool:
    return study.study_name.endswith(search_name([""], is_control=True))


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
    subject = (
        "**This study is the static control** of the joint search of the same name. A trial keeps one dropout rate "
        "throughout, and its other knobs are tuned as that search's are."
        if _is_control(study)
        else "Each trial is a dropout schedule."
    )
    parts = [
        "### Trials\n",
        f"{subject} A trial's value is the final validation loss in nats, averaged over the seeds and "
        "cells, and its intermediate values are the losses after each stage. Early losses mislead: the best schedule "
        "is often the worst after the first stage.\n",
        "The dashboard's best trial owes its place partly to noise, and need not be the winner. The winner is named "
        "at the top of this note when the search ends.\n",
        "### Protocol\n",
        _table(["cell", *map(_code, varied)], by_cell),
        _settings_table({name: value for name, value in shared.items() if name not in varied}),
        "### Search\n",
        _settings_table(settings),
    ]
    save_note(study, "\n".join(parts))


def note_with_winner(study: optuna.Study, winner: int | None) -> str:
    """The study's note as it should now be: it opens with the winner, if there is one."""
    rest = _WINNER.sub("", get_note(study))
    if winner is None:
        return rest
    # The winner is not among these if a reader marked it as failed while it ran.
    losses = {of.number: of.values[0] for of in study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])}
    best = min(losses, key=losses.__getitem__, default=winner)
    why = "It is both the dashboard's best trial and"
    if winner != best:
        why = (
            f"The dashboard calls trial {best} the best, because it sees only the search's seeds: there it "
            f"has a loss of {_loss(losses[best])}, against {_loss(losses.get(winner, math.nan))}. The leaders then ran "
            f"again on fresh seeds. Over all the seeds, trial {winner} has the lowest loss, so it is"
        )
    return f"**Trial {winner} won.** {why} the report's winner.\n\n{rest}"


def _loss(value: float) -> str:
    return "-" if math.isnan(value) else "diverged" if math.isinf(value) else f"{value:.4f}"


def _bar(share: float) -> str:
    whole, eighths = divmod(round(8 * _BAR_WIDTH * share), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _rates(trial: FrozenTrial) -> list[float]:
    """A shared trial's own attribute has its first cell's rates. These are the means over its cells."""
    by_cell = trial.user_attrs.get("cells", {}).values() or [trial.user_attrs]
    return [*map(fmean, zip(*(cell["dropout"] for cell in by_cell), strict=True))]


def _stage_table(rates: Sequence[float], curves: Curves, prefixes: Sequence[int] | None, kind: str = "") -> str:
    columns = {"stage": [str(number) for number in range(1, len(rates) + 1)]}
    if prefixes:
        columns["unique tokens"] = [f"{size:,}" for size in prefixes]
    measured = {
        "dropout": [f"{rate:.3f} {_bar(rate)}" for rate in rates],
        "validation loss": [*map(_loss, curves.val)],
        "training loss": [*map(_loss, curves.train)],
    }
    columns |= {kind + name: cells for name, cells in measured.items()}
    return _table(list(columns), list(zip_longest(*columns.values(), fillvalue="-")))


def _trial_note(trial: FrozenTrial, prefixes: Mapping[str, Sequence[int]]) -> str:
    curves, cells = Curves.of(trial), trial.user_attrs.get("cells", {})
    parts = [as_text(curves)]
    if cells:
        parts += [f"#### Means over the {len(cells)} cells\n", _stage_table(_rates(trial), curves, None, "mean ")]
        for name, cell in cells.items():
            parts += [
                _heading(name),
                _stage_table(cell["dropout"], Curves.of(trial, name), prefixes.get(name)),
            ]
        parts.append("The trial's `dropout` attribute has the first cell's rates.\n")
    else:
        parts.append(_stage_table(_rates(trial), curves, next(iter(prefixes.values()))))
    if knobs := {name: value for name, value in trial.user_attrs.items() if name in KNOBS and name != "dropout"}:
        parts.append(_settings_table(knobs))
    return "\n".join(parts)


def describe_trial(stored: optuna.Trial, finished: FrozenTrial, prefixes: Mapping[str, Sequence[int]]) -> None:
    """Draw the losses of a trial that has been told, and tabulate them with its rates. `prefixes` are by cell."""
    is_complete = finished.state == TrialState.COMPLETE
    if finished.number < NOTED_TRIALS or (is_complete and finished.values[0] <= stored.study.best_value):
        save_note(stored, _trial_note(finished, prefixes))


def _leaders_title(study: optuna.Study, best: FrozenTrial, winner: int | None) -> str:
    lines = ["Static control: leading rates" if _is_control(study) else "Leading schedules"]
    lines[0] += ", and their final loss"
    if winner == best.number:
        lines.append(f"Trial {winner} won.")
    elif winner is not None:
        lines.append(f"Trial {winner} won, once fresh seeds were counted too.")
        lines.append(f"Trial {best.number} is best only on the search's seeds, whose losses these are.")
    return "<br>".join([lines[0], *(f'<span style="font-size:13px">{line}</span>' for line in lines[1:])])


def draw_leaders(study: optuna.Study, winner: int | None = None, trials: Sequence[FrozenTrial] = ()) -> None:
    """Replace the figure of the best schedules so far. Its `trials`, if they are at hand, spare reading them back."""
    complete = [of for of in trials or study.get_trials(deepcopy=False) if of.state == TrialState.COMPLETE]
    usable = (trial for trial in complete if math.isfinite(trial.values[0]) and "dropout" in trial.user_attrs)
    leaders = heapq.nsmallest(_N_LEADERS, usable, key=lambda trial: trial.values[0])
    if not leaders:
        return
    title = _leaders_title(study, leaders[0], winner)
    # The winner takes the first and boldest line, even from outside the leaders.
    leaders = [of for of in complete if of.number == winner] + [of for of in leaders if of.number != winner]
    rate = "Dropout rate, mean over the cells" if "cells" in leaders[0].user_attrs else "Mean dropout rate"
    lines = [
        {
            "name": f"trial {trial.number}: {trial.values[0]:.4f}" + " (winner)" * (trial.number == winner),
            "x0": 1,
            "y": [round(rate, 4) for rate in _rates(trial)],
            **line_style(rank),
        }
        for rank, trial in enumerate(leaders)
    ]
    # Grey on nothing suits the dashboard's light theme and its dark one.
    axis = {"gridcolor": "#8884", "zeroline": False}
    layout = {
        "title": {"text": title, "x": 0.02, "y": 0.95, "yanchor": "top"},
        "xaxis": {**axis, "title": {"text": "Stage"}, "dtick": math.ceil(len(leaders[0].user_attrs["dropout"]) / 10)},
        "yaxis": {**axis, "title": {"text": rate}, "rangemode": "tozero"},
        "font": {"color": GREY},
        "paper_bgcolor": "#0000",
        "plot_bgcolor": "#0000",
        "margin": {"l": 60, "r": 10, "t": 50 + 22 * title.count("<br>"), "b": 50},
    }
    save_plotly_graph_object(study, _Figure(lines, layout), graph_object_id="leading-schedules")
