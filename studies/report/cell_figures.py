"""Figures of the schedules in one cell. A schedule has the same colour and shape in each."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal

from dropout_decay.search.palette import GREY, line_style
from dropout_decay.studies.report.figure import INK, Figure, Trace, axis, label, numbers, rule
from dropout_decay.studies.report.series import CellRuns, Series, best_static
from dropout_decay.studies.statistics import mean_and_sd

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


def _curve(index: int, series: Series, column: str, from_trace: bool) -> Iterator[Trace]:
    by_seed = [run.trace if from_trace else run.stage_ends for run in series.runs.values()]
    by_point = list(zip(*by_seed, strict=False))
    by_point = by_point[:: -math.ceil(len(by_point) / _MOST_POINTS)][::-1]
    tokens = [points[0].tokens for points in by_point]
    losses = [[getattr(point, column) for point in points] for points in by_point]
    style, whole = line_style(index), [at for at, of in enumerate(losses) if all(map(math.isfinite, of))]
    if len(by_seed) > 1 and whole:
        yield {
            "x": [tokens[at] for at in (*whole, *reversed(whole))],
            "y": numbers([*(max(losses[at]) for at in whole), *(min(losses[at]) for at in reversed(whole))]),
            "mode": "none",
            "fill": "toself",
            "fillcolor": style["line"]["color"] + "2e",
            "hoverinfo": "skip",
            "showlegend": False,
            "legendgroup": str(index),
        }
    mode = "lines+markers" if len(whole) <= _MOST_MARKERS else "lines"
    means = numbers(sum(of) / len(of) for of in losses)
    yield {"name": _legend(series), "x": tokens, "y": means, "mode": mode, "legendgroup": str(index), **style}


def curves(cell: CellRuns, shown: Sequence[Series], kind: Literal["validation", "training"]) -> Figure | None:
    column = {"validation": "val_loss", "training": "train_loss"}[kind]
    runs = [run for series in shown for run in series.runs.values()]
    # The trace takes fewer batches than a stage's end does, so one line cannot mix them.
    from_trace = all(len(run.trace) > len(cell.stages) for run in runs)
    data = [trace for index, of in enumerate(shown) for trace in _curve(index, of, column, from_trace)]
    if all(loss is None for trace in data for loss in trace["y"]):
        return None
    ends = [stage.sampled_tokens for stage in cell.stages]
    layout = {
        "xaxis": axis("Tokens sampled", showgrid=False, range=[0, 1.03 * ends[-1]]),
        "yaxis": axis(f"{kind.capitalize()} loss (nats)"),
        "shapes": [rule(x=end, color="#aaaaaa", dash="dot") for end in ends],
    }
    caption = (
        f"{kind.capitalize()} loss {'at each trace point' if from_trace else 'after each stage'}"
        f"{', on the prefix and without dropout' if kind == 'training' else ''}. Dotted lines end the stages. "
    )
    has_bands = any(len(of.runs) > 1 for of in shown)
    caption += "Lines are means, and bands span the seeds." if has_bands else "One seed, so there is no band."
    return Figure(kind, caption, data, layout)


def _above(series: Series, reference: Series) -> tuple[float, float]:
    gains = series.gains_over(reference)
    return mean_and_sd([-gain for gain in gains]) if gains else (math.nan, math.nan)


def _error_bars(sds: Sequence[float], colour: str) -> dict[str, object]:
    return {"type": "data", "array": numbers(sds), "color": colour, "thickness": 1, "width": 3}


def static_sweep(grid: Sequence[Series], shown: Sequence[Series], twin: Series | None = None) -> Figure | None:
    """`twin` is the grid's best rate on the seeds of `shown`, if those are not the grid's."""
    statics = sorted((of for of in grid if of.schedule.is_static), key=lambda of: of.schedule.dropout)
    if len(statics) < 2 or not (best := best_static(statics)):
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
    shapes = [rule(y=level, color=GREY)]
    for index, series in enumerate(shown):
        mean, sd = _above(series, twin or best)
        if math.isfinite(mean) and not series.schedule.is_static:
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
    y_title = "Final loss less the best static's (nats)" if twin else "Final validation loss (nats)"
    layout = {"xaxis": axis("Mean dropout rate", showgrid=False), "yaxis": axis(y_title), "shapes": shapes}
    return Figure("static", caption, data, layout)
