"""Figures of the schedules in one cell. A schedule has the same colour and shape in each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

from dropout_decay.base.palette import GREY, line_style
from dropout_decay.studies.claims.statistics import mean_and_sd
from dropout_decay.studies.report.figure import INK, Figure, Trace, axis, label, numbers, rule, translucent
from dropout_decay.studies.report.series import CellResults, Series, best_static

_MOST_POINTS = 300
_MOST_MARKERS = 12


def _legend(series: Series) -> str:
    return label(series.label) + (" (diverged)" if series.diverged else "")


def rates(shown: Sequence[Series]) -> Figure:
    stages = list(range(1, len(shown[0].schedule.dropout) + 1))
    mode = "lines+markers" if len(stages) <= _MOST_MARKERS else "lines"
    data = [
        {"name": _legend(of), "x": stages, "y": numbers(of.schedule.dropout), "mode": mode, "cliponaxis": False}
        | line_style(index)
        for index, of in enumerate(shown)
    ]
    layout = {
        "xaxis": axis("Stage", dtick=math.ceil(len(stages) / 10), showgrid=False),
        "yaxis": axis("Dropout rate", rangemode="tozero"),
    }
    ramps = " Each is the stage's mean: a ramp varies it inside the stage."
    return Figure("rates", "Dropout rate by stage." + ramps * any(of.schedule.ramp for of in shown), data, layout)


def _curve(index: int, name: str, by_seed: Sequence[Mapping[int, float]]) -> Iterator[Trace]:
    """A band over the seeds and a line through their mean. Each seed has its losses by tokens sampled."""
    tokens = sorted(set.intersection(*map(set, by_seed)))
    tokens = tokens[:: -math.ceil(len(tokens) / _MOST_POINTS) or 1][::-1]
    losses = {at: [of_seed[at] for of_seed in by_seed] for at in tokens}
    style, whole = line_style(index), [at for at in tokens if all(map(math.isfinite, losses[at]))]
    if len(by_seed) > 1 and whole:
        yield {
            "x": [*whole, *reversed(whole)],
            "y": numbers([*(max(losses[at]) for at in whole), *(min(losses[at]) for at in reversed(whole))]),
            "mode": "none",
            "fill": "toself",
            "fillcolor": translucent(style["line"]["color"]),
            "hoverinfo": "skip",
            "showlegend": False,
            "legendgroup": str(index),
        }
    mode = "lines+markers" if len(whole) <= _MOST_MARKERS else "lines"
    means = numbers(sum(of) / len(of) for of in losses.values())
    yield {"name": name, "x": tokens, "y": means, "mode": mode, "legendgroup": str(index), **style}


def _over_tokens(
    name: str, caption: str, cell: CellResults, data: list[Trace], y_axis: dict[str, Any]
) -> Figure | None:
    if all(loss is None for trace in data for loss in trace["y"]):
        return None
    ends = [stage.sampled_tokens for stage in cell.stages]
    layout = {
        "xaxis": axis("Tokens sampled", showgrid=False, range=[0, 1.03 * ends[-1]]),
        "yaxis": y_axis,
        "shapes": [rule(x=end, color="#aaaaaa", dash="dot") for end in ends],
    }
    has_bands = any("fill" in trace for trace in data)
    seeds = "Lines are means, and bands span the seeds." if has_bands else "One seed, so there is no band."
    return Figure(name, f"{caption} Dotted lines end the stages. {seeds}", data, layout)


def curves(cell: CellResults, shown: Sequence[Series], kind: Literal["validation", "training"]) -> Figure | None:
    column = {"validation": "val_loss", "training": "train_loss"}[kind]
    # The trace takes fewer batches than a stage's end does, so one line cannot mix them.
    from_trace = all(len(run.trace) > len(cell.stages) for series in shown for run in series.runs.values())
    data: list[Trace] = []
    for index, series in enumerate(shown):
        by_seed = [run.trace if from_trace else run.stage_ends for run in series.runs.values()]
        data += _curve(index, _legend(series), [{at.tokens: getattr(at, column) for at in of} for of in by_seed])
    text = {"validation": ", on the first half of the split", "training": ", on the prefix and without dropout"}[kind]
    when = "at each trace point (which takes its own batches)" if from_trace else "after each stage"
    caption = f"{kind.capitalize()} loss {when}{text if cell.protocol else ''}."
    return _over_tokens(kind, caption, cell, data, axis(f"{kind.capitalize()} loss (nats)"))


def differences(cell: CellResults, shown: Sequence[Series], reference: Series) -> Figure | None:
    """The curves themselves fall too far for a gain to be seen on them."""
    data: list[Trace] = []
    for index, series in enumerate(shown):
        by_seed = [
            {ours.tokens: ours.val_loss - theirs.val_loss for ours, theirs in zip(*ends, strict=True)}
            for seed, run in series.on(reference.runs).runs.items()
            for ends in [(run.stage_ends, reference.runs[seed].stage_ends)]
        ]
        if by_seed and series is not reference:
            data += _curve(index, _legend(series), by_seed)
    caption = f"Validation loss less that of {reference.label} on the same seed. Below zero is better."
    if reference.role == "claim" and cell.protocol:
        caption += " Lines are on the first half of the split. Crosses are on the second half, as the table is."
        for index, series in enumerate(shown):
            if series is not reference and (gains := series.gains_over(reference)):
                place = {"x": [cell.stages[-1].sampled_tokens], "y": numbers([-sum(gains) / len(gains)])}
                marker = {"symbol": "x", "size": 10, "color": line_style(index)["line"]["color"]}
                unlisted = {"name": _legend(series), "showlegend": False, "legendgroup": str(index)}
                data.append({"mode": "markers", "marker": marker, **place, **unlisted})
    y_axis = axis("Difference in validation loss (nats)", rangemode="tozero", zeroline=True, zerolinecolor=INK)
    return _over_tokens("difference", caption, cell, data, y_axis)


def _above(series: Series, reference: Series) -> tuple[float, float]:
    gains = series.gains_over(reference)
    return mean_and_sd([-gain for gain in gains]) if gains else (math.nan, math.nan)


def _error_bars(sds: Sequence[float], colour: str) -> dict[str, object]:
    return {"type": "data", "array": numbers(sds), "color": colour, "thickness": 1, "width": 3}


def static_sweep(grid: Sequence[Series], shown: Sequence[Series], twin: Series | None = None) -> Figure | None:
    """`twin` is the grid's best rate on the seeds of `shown`, if those are not the grid's."""
    statics = sorted((of for of in grid if of.schedule.is_static), key=lambda of: of.schedule.dropout)
    best = best_static(of for of in statics if not twin or of.schedule.dropout == twin.schedule.dropout)
    if len(statics) < 2 or not best:
        return None
    # Seeds differ by more than schedules do, so every point is placed by its paired difference from the best.
    level = 0.0 if twin else best.loss
    means, sds = zip(*(_above(of, best) for of in statics), strict=True)
    data: list[Trace] = [
        {
            "name": "static rates",
            "x": [of.schedule.dropout[0] for of in statics],
            "y": numbers(level + mean for mean in means),
            "error_y": _error_bars(sds, GREY),
            "mode": "lines+markers",
            "line": {"color": INK, "width": 1.4},
            "marker": {"color": "white", "size": 6, "line": {"color": INK, "width": 1.4}},
        }
    ]
    shapes, drawn = [rule(y=level, color=GREY)], {of.schedule for of in statics}
    for index, series in enumerate(shown):
        mean, sd = _above(series, twin or best)
        if math.isfinite(mean) and series is not twin and series.schedule not in drawn:
            marker = line_style(index)["marker"] | {"size": 10}
            point = {"x": [fmean(series.schedule.dropout)], "y": numbers([level + mean]), "mode": "markers"}
            bars = _error_bars([sd], marker["color"])
            data.append({"name": _legend(series), **point, "marker": marker, "error_y": bars})
    caption = "Final loss against static rate, with each schedule at its mean rate. The grey line is the best static."
    if any(len(of.runs) > 1 for of in (*statics, *shown)):
        caption += " Bars are one standard deviation of the difference from it, seed by seed."
    if twin:
        caption += " Static rates are on the seeds that chose the best, and schedules on the claim's."
    if diverged := [f"{of.schedule.dropout[0]:g}" for of in statics if of.diverged]:
        caption += f" Diverged, and not drawn: {', '.join(diverged)}."
    y_title = "Final loss less best static's (nats)" if twin else "Final validation loss (nats)"
    layout = {"xaxis": axis("Mean dropout rate", showgrid=False), "yaxis": axis(y_title), "shapes": shapes}
    return Figure("static", caption, data, layout)
