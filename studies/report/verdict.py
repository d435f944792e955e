"""What the evidence shows, in plain words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from dropout_decay.search.runs.rows import Comparison
from dropout_decay.studies.report.findings import Claim, Findings
from dropout_decay.studies.report.series import CellResults, best_static, ranked

_CONTROLS = {
    "best_static": "the best static rate",
    "static_off_last": "that rate with none in the last stage",
    "linear_decay": "a linear decay",
    "tuned_static": "an equally tuned static rate",
}


@dataclass(frozen=True)
class Paragraph:
    text: str
    points: Sequence[str] = ()


@dataclass(frozen=True)
class Verdict:
    headline: str
    paragraphs: list[Paragraph]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _nats(value: float, sign: str = "") -> str:
    """An end of an interval must not round to zero, since its sign is the verdict."""
    places = 3 if abs(value) >= 0.001 or not value else 1 - math.floor(math.log10(abs(value)))
    return f"{value:{sign}.{places}f}".replace("-", "−")


def _gain(of: Comparison) -> str:
    interval = f"95% interval {_nats(of.low)} to {_nats(of.high)}" if math.isfinite(of.low) else "one seed: no interval"
    return f"{_nats(of.gain, '+')} nats ({interval})"


def _point(of: Comparison) -> str:
    control = _CONTROLS.get(of.control, of.control)
    rate = f", {of.control_dropout[0]:.3g}" if of.control in ("best_static", "tuned_static") else ""
    if not math.isfinite(of.gain):
        return f"Against {control}{rate}: a run diverged, so there is no gain to give."
    wins = f"ahead on {of.wins} of {counted(of.seeds, 'seed')}"
    return f"Against {control}{rate}: {of.verdict}. {_gain(of)}, {wins}."


def _claims_headline(claims: Sequence[Claim], candidate: str) -> str:
    firsts = [claim.comparisons[0] for claim in claims]
    first, control = firsts[0], _CONTROLS.get(firsts[0].control, firsts[0].control)
    n_held_out = sum(claim.is_holdout for claim in claims)
    if n_held_out == len(claims):
        where = "On held-out text"
    elif claims[0].novelty is None:
        where = "On the corpus that was searched"
    elif all(claim.novelty and claim.novelty.corpus_is_new is False for claim in claims):
        where = "On text that was not held out"
    else:
        where = "On text of which only some was held out" if n_held_out else "On text not verified as held out"
    if len(claims) > 1:
        better, worse = (sum(of.verdict == verdict for of in firsts) for verdict in ("better", "worse"))
        lost = f", and lost to it in {worse}" if worse else ""
        return f"{where}, {candidate} beat {control} in {better} of {len(claims)} cells{lost}."
    if not math.isfinite(first.gain):
        return f"A run diverged, so {candidate} cannot be compared with {control}."
    if first.verdict == "better":
        return f"{where}, {candidate} beat {control} by {_gain(first).removeprefix('+')}."
    if first.verdict == "worse":
        return f"{where}, {candidate} lost to {control}: {_gain(first)}."
    return f"{where}, there is no evidence that {candidate} beats {control}: {_gain(first)}."


def _claim_paragraphs(claims: Sequence[Claim]) -> Iterator[Paragraph]:
    for claim in claims:
        if claim.novelty:
            standing = claim.novelty.description
            opening = f"The formula was tested on {claim.subject}. {standing[:1].upper()}{standing[1:]}."
        else:
            opening = f"The joint winner was tested on {claim.subject}. Not a holdout: the search used this corpus."
        yield Paragraph(opening, [_point(of) for of in claim.comparisons])
    if claims:
        # A user's function may return no separate loss for the claim.
        is_reused = any(run.claim == run.final < math.inf for of in claims for run in of.candidate.runs.values())
        text = (
            "but the validation data is that on which rates were chosen" if is_reused else "or on that validation data"
        )
        yield Paragraph(
            "A gain is the control's final validation loss less the schedule's, on paired seeds. Nothing was chosen "
            f"on those seeds, {text}. An interval covers seed noise on one corpus, not other corpora, and is not "
            "corrected for the number of comparisons."
        )


def _run_point(cell: CellResults) -> str:
    series = ranked(cell.with_role("run"))
    static = best_static(series)
    best = next((of for of in series if not of.schedule.is_static and not of.diverged), None)
    if series[0].diverged:
        return f"{cell.name}: every schedule diverged."
    if not (static and best and (gains := best.gains_over(static))):
        return f"{cell.name}: the lowest final loss was {series[0].loss:.4f} nats, from {series[0].label}."
    gain, rate = fmean(gains), static.schedule.dropout[0]
    wins = f"ahead on {sum(of > 0 for of in gains)} of {counted(len(gains), 'seed')}"
    rates = [of.schedule.dropout[0] for of in series if of.schedule.is_static]
    edge = " That rate is at the edge of those tried, so a gain may be overstated."
    return (
        f"{cell.name}: {best.label} ended at {best.loss:.4f} nats, {_nats(abs(gain))} "
        f"{'below' if gain > 0 else 'above'} the best static rate, {rate:g}, and was {wins}."
        + (edge if rate in (min(rates) or None, max(rates)) else "")
        + (" One seed has no spread and no interval." if len(gains) == 1 else "")
    )


def _search_paragraph(findings: Findings) -> Paragraph:
    searches = [search for search in findings.searches if not search.is_control]
    n_cells, n_trials = sum(len(of.cells) for of in searches), sum(len(of.trials) for of in searches)
    text = f"The search ran {counted(n_trials, 'trial')} to the end, in {counted(n_cells, 'cell')}."
    if gains := sorted(filter(math.isfinite, (of.trials[0].loss - of.leaders[0].loss for of in searches))):
        span = " to ".join(dict.fromkeys(map(_nats, (gains[0], gains[-1]))))
        text += f" It improved on its first trial by {span} nats. That is no claim: it chose on the same seeds."
    if findings.frozen and not findings.holdouts:
        text += " A formula was fitted, but there is no evidence yet that it helps. Test it with the holdout command."
    return Paragraph(text)


def _headline(findings: Findings, run_cells: Sequence[CellResults]) -> str:
    if findings.holdouts:
        name, formula = findings.held_out or (None, None)
        is_superseded = findings.frozen and findings.frozen.formula != formula
        other = f"the formula {name}" if name else "an earlier formula"
        return _claims_headline(findings.holdouts, other if is_superseded else "the formula")
    if findings.joint:
        return _claims_headline(findings.joint, "the joint schedule")
    if findings.frozen:
        return "A formula was fitted, but it has not been tested on held-out text."
    if findings.searches:
        return "Schedules were searched, but none has been tested on held-out text."
    if run_cells:
        names = {series.label for cell in run_cells for series in cell.with_role("run")}
        return f"{counted(len(names), 'schedule')} trained, with nothing held out."
    return "There is no result yet." if findings.cells else "No run has finished yet."


def reach_verdict(findings: Findings) -> Verdict:
    paragraphs = list(_claim_paragraphs(findings.claims))
    if findings.searches:
        paragraphs.append(_search_paragraph(findings))
    if run_cells := [cell for cell in findings.cells if cell.with_role("run")]:
        text = (
            "Given schedules were trained on paired seeds. The best of them and the best static rate were chosen on "
            "the seeds and validation text that they are scored on, so a gain here is no claim."
        )
        paragraphs.append(Paragraph(text, [_run_point(cell) for cell in run_cells]))
    finals = [run.final for cell in findings.cells for series in cell.series for run in series.runs.values()]
    if n_diverged := sum(not math.isfinite(loss) for loss in finals):
        paragraphs.append(Paragraph(f"{n_diverged:,} of {counted(len(finals), 'run')} diverged."))
    return Verdict(_headline(findings, run_cells), paragraphs)
