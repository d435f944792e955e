"""Figures of whole steps: the gains, the fit, and a search's progress."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

from dropout_decay.base.palette import COLOURS, GREY, line_style
from dropout_decay.schedules.formula.frozen import FrozenFormula
from dropout_decay.search.runs.rows import Comparison
from dropout_decay.studies.claims.statistics import BETTER, DIVERGED, NO_EFFECT, TOO_FEW, WORSE
from dropout_decay.studies.claims.summary import POOLED, hardest
from dropout_decay.studies.report.figure import INK, Figure, Trace, axis, label, numbers
from dropout_decay.studies.report.findings import Claim, SearchedCells, Tested

_ROW_HEIGHT = 34
_VERDICT_MARKERS = {
    BETTER: {"color": COLOURS[0], "symbol": "circle"},
    NO_EFFECT: {"color": "#555555", "symbol": "square"},
    TOO_FEW: {"color": "#555555", "symbol": "square-open"},
    WORSE: {"color": COLOURS[1], "symbol": "triangle-left"},
}


def _forest_layout(title: str, ticks: Mapping[int, str], n_rows: int) -> dict[str, Any]:
    labelled = {"tickvals": list(ticks), "ticktext": list(ticks.values()), "range": [n_rows - 0.3, -0.6]}
    return {
        "height": 110 + _ROW_HEIGHT * n_rows,
        "xaxis": axis(title, rangemode="tozero", zeroline=True, zerolinecolor=INK),
        "yaxis": axis("", showgrid=False, showline=False, ticks="", ticklabelstandoff=8, **labelled),
    }


def _intervals(name: str, points: Sequence[tuple[float, Comparison]], style: dict[str, Any]) -> Trace:
    margins = numbers(of.high - of.gain for _, of in points)
    bars = {"type": "data", "array": margins, "color": style["color"], "thickness": 1.8, "width": 4}
    place = {"x": numbers(of.gain for _, of in points), "y": [row for row, _ in points], "error_x": bars}
    hover = {"text": [label(of.control) for _, of in points], "hoverinfo": "x+name+text"}
    return {"name": name, "mode": "markers", "marker": style | {"size": 9}, **place, **hover}


def summary(tested: Sequence[Tested]) -> Figure:
    by_candidate = [
        {claim.subject: hardest(claim.comparisons) for claim in of.claims}
        | ({POOLED: hardest(of.pooled)} if of.pooled else {})
        for of in tested
    ]
    subjects = sorted(dict.fromkeys(chain(*by_candidate)), key=lambda subject: subject == POOLED)
    data = []
    for index, (of, found) in enumerate(zip(tested, by_candidate, strict=True)):
        shift = 0.55 * ((index + 0.5) / len(tested) - 0.5)
        points = [(subjects.index(subject) + shift, against) for subject, against in found.items()]
        data.append(_intervals(label(of.label), points, line_style(index)["marker"]))
    ticks = {row: "<b>pooled</b>" if subject == POOLED else label(subject) for row, subject in enumerate(subjects)}
    caption = (
        "Gain in final validation loss over the hardest of the tuned controls, with 95% intervals over paired seeds. "
        "The pooled gain is over the one control that is hardest on average. Right of zero is better."
    )
    layout = _forest_layout("Gain over the hardest control (nats)", ticks, len(subjects))
    return Figure("summary", caption, data, layout | {"height": layout["height"] + 8 * len(subjects) * len(tested)})


def gains(claims: Sequence[Claim]) -> Figure:
    headings, ticks, by_seed = [], {}, []
    by_verdict: dict[str, list[tuple[float, Comparison]]] = {verdict: [] for verdict in _VERDICT_MARKERS}
    row, has_rivals = 0, len({claim.candidate.label for claim in claims}) > 1
    for claim in claims:
        text = f"{f'{label(claim.candidate.label)} on ' * has_rivals}<b>{label(claim.subject)}</b> ({claim.standing})"
        place = {"xref": "paper", "x": 0, "xanchor": "left", "y": row, "bgcolor": "white", "showarrow": False}
        headings.append({"text": text, "font": {"size": 12}, **place})
        for control, of in zip(claim.controls, claim.comparisons, strict=True):
            row += 1
            ticks[row] = label(of.control) + ("<br>(a run diverged)" if of.verdict == DIVERGED else "")
            by_seed += [(gain, row + 0.27) for gain in claim.candidate.gains_over(control)]
            by_verdict.get(of.verdict, by_verdict[TOO_FEW]).extend([(row, of)] * (of.verdict != DIVERGED))
        row += 1
    seeds = {"x": numbers(gain for gain, _ in by_seed), "y": [at for _, at in by_seed], "hoverinfo": "x"}
    marker = {"symbol": "line-ns", "size": 5, "line": {"color": GREY, "width": 1.2}}
    data: list[Trace] = [{"name": "one seed", "mode": "markers", "marker": marker, "legendrank": 2000, **seeds}]
    data += (_intervals(name, points, _VERDICT_MARKERS[name]) for name, points in by_verdict.items() if points)
    caption = "Paired gains in final validation loss over each control, with 95% intervals. Right of zero is better."
    layout = _forest_layout("Gain over the control (nats)", ticks, row)
    return Figure("gains", caption, data, layout | {"annotations": headings})


def fit(frozen: FrozenFormula, searches: Sequence[SearchedCells]) -> Figure | None:
    winners = {
        cell.name: series.schedule.dropout
        for search in searches
        if not search.is_control
        for cell, series in search.leaders[0].by_cell.items()
        if not series.diverged
    }
    cells = [cell for cell in frozen.cells if len(winners.get(cell.name, ())) == len(cell.stages)]
    if not (cells and frozen.formula.coefficients):
        return None
    found = [rate for cell in cells for rate in winners[cell.name]]
    fitted = [rate for cell in cells for rate in frozen.formula.rates(cell.stages)]
    stages = [stage.number for cell in cells for stage in cell.stages]
    spans: dict[str, list[float | None]] = {"x": [], "y": []}
    for of_cell in frozen.summary.rates if frozen.summary else ():
        for rate, interval in zip(winners.get(of_cell.name, ()), of_cell.rates, strict=False):
            spans["x"] += [rate, rate, None]
            spans["y"] += [interval.low, interval.high, None]
    top = 1.05 * max(*found, *fitted, *filter(None, spans["y"]), 0.05)
    scale = {"title": {"text": "Stage"}, "thickness": 10, "dtick": math.ceil(max(stages) / 10), "outlinewidth": 0}
    marker = {"color": stages, "colorscale": "Viridis", "colorbar": scale, "size": 9}
    data: list[Trace] = [
        {"mode": "lines", "line": {"color": "#bbbbbb", "width": 1}, "hoverinfo": "skip", **spans},
        {
            "x": numbers(found),
            "y": numbers(fitted),
            "mode": "markers",
            "marker": marker | {"line": {"color": INK, "width": 0.6}},
            "text": [f"{label(cell.name)}, stage {stage.number}" for cell in cells for stage in cell.stages],
            "hoverinfo": "x+y+text",
        },
    ]
    diagonal = {"type": "line", "x0": 0, "y0": 0, "x1": top, "y1": top, "layer": "below"}
    layout = {
        "xaxis": axis("Best rate found", range=[-0.03 * top, top], showgrid=False),
        "yaxis": axis("Formula's rate", range=[-0.03 * top, top], showgrid=False),
        "shapes": [diagonal | {"line": {"color": INK, "width": 1, "dash": "dash"}}],
        "showlegend": False,
    }
    caption = (
        "The formula's rate against the winning trial's, for each cell and stage, with the fit's 95% intervals. "
        "The fit uses every trial, not just the winner, so it need not follow the dashed line of equality."
    )
    return Figure("fit", caption, data, layout)


def progress(search: SearchedCells) -> Figure | None:
    losses, spent = [trial.loss for trial in search.trials], numbers(search.compute_spent())
    finite = sorted(filter(math.isfinite, losses))
    if not finite:
        return None
    winner = search.trials.index(search.leaders[0])
    best = numbers(accumulate(losses, min))
    steps = [at for at in range(len(best)) if at in (0, len(best) - 1) or best[at] != best[at - 1]]
    data: list[Trace] = [
        {
            "name": "trial",
            "x": spent,
            "y": numbers(losses),
            "text": [f"trial_{trial.number}" for trial in search.trials],
            "mode": "markers",
            "marker": {"color": GREY, "size": 6 if len(losses) < 200 else 3, "opacity": 0.6},
        },
        {
            "name": "best so far",
            "x": [spent[at] for at in steps],
            "y": [best[at] for at in steps],
            "mode": "lines",
            "line": {"color": COLOURS[0], "shape": "hv", "width": 2.2},
        },
        {
            "name": "winner" if search.winner is not None else "leader",
            "x": [spent[winner]],
            "y": numbers([losses[winner]]),
            "mode": "markers",
            "marker": {"color": COLOURS[1], "symbol": "star", "size": 13},
        },
    ]
    whose = "the static control's search" if search.is_control else "the search"
    caption = f"Progress of {whose}. Compute counts a beginning that trials share once, and leaves out pruned trials."
    # One wild trial would flatten the rest.
    spread = finite[3 * (len(finite) - 1) // 4] - finite[0]
    limits: dict[str, Any] = {}
    if spread and (n_above := sum(loss > finite[0] + 5 * spread for loss in finite)):
        limits["range"] = [finite[0] - 0.25 * spread, finite[0] + 5 * spread]
        caption += f" Above the plot: {n_above:,}."
    if len(finite) < len(losses):
        caption += f" Diverged: {len(losses) - len(finite):,}."
    layout = {
        "xaxis": axis(f"Compute spent by {whose} (whole runs)", rangemode="tozero", showgrid=False),
        "yaxis": axis("Final validation loss (nats)", **limits),
    }
    return Figure("control-progress" if search.is_control else "progress", caption, data, layout)
