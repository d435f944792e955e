"""What the evidence shows, in plain words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from statistics import fmean

from dropout_decay.search.runs.rows import Comparison
from dropout_decay.studies.claims.statistics import BETTER, DIVERGED, NO_EFFECT, WORSE
from dropout_decay.studies.claims.summary import POOLED, hardest
from dropout_decay.studies.report.findings import Claim, Findings, Tested
from dropout_decay.studies.report.series import CellResults, Series, best_static, ranked

_CONTROLS = {
    "best_static": "the best static rate",
    "static_off_last": "the best static rate with none in the last stage",
    "linear_decay": "the best linear decay",
    "tuned_static": "a tuned static rate",
    "tuned_off_last": "a tuned static rate with none in the last stage",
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


def _name(of: Comparison) -> str:
    return of.control if of.is_head_to_head else _CONTROLS.get(of.control, of.control)


def _advice(of: Comparison) -> str:
    return f" About {of.seeds_needed} seeds would settle it." if of.seeds_needed else ""


def _point(of: Comparison) -> str:
    rate = f", from {of.control_dropout[0]:.3g}" if of.control_dropout and not of.is_head_to_head else ""
    opening = f"Against {_name(of)}{rate if len(set(of.control_dropout)) > 1 else rate.replace('from ', '')}"
    if not math.isfinite(of.gain):
        return f"{opening}: a run diverged, so there is no gain to give."
    wins = f"ahead on {of.wins} of {counted(of.seeds, 'pair' if of.cell == POOLED else 'seed')}"
    return f"{opening}: {of.verdict}. {_gain(of)}, {wins}.{_advice(of)}"


def _where(claims: Sequence[Claim]) -> str:
    n_held_out = sum(claim.is_holdout for claim in claims)
    if n_held_out == len(claims):
        return "On held-out text"
    if claims[0].novelty is None:
        return "On the corpus that was searched"
    if all(claim.novelty and claim.novelty.corpus_is_new is False for claim in claims):
        return "On text that was not held out"
    return "On text of which only some was held out" if n_held_out else "On text not verified as held out"


def _claims_headline(tested: Tested, candidate: str) -> str:
    claims = tested.counted
    where, against = _where(claims), [hardest(claim.comparisons) for claim in claims]
    attempt = max(claim.comparisons[0].attempt for claim in tested.claims)
    attempts = f" This is attempt {attempt} on this text." * (attempt > 1)
    if len(claims) > 1:
        better, worse = (sum(of.verdict == verdict for of in against) for verdict in (BETTER, WORSE))
        text = f"{where}, {candidate} beat every control in {better} of {len(claims)} cells"
        text += f", and lost to one in {worse}." if worse else "."
        if tested.pooled and math.isfinite((pooled := hardest(tested.pooled)).gain):
            text += f" Pooled, its gain over the hardest, {_name(pooled)}, is {_gain(pooled)}."
        return text + attempts
    (of,) = against
    control = f"its hardest control, {_name(of)}" if len(claims[0].comparisons) > 1 else _name(of)
    if of.verdict == DIVERGED:
        return f"A run diverged, so {candidate} cannot be compared with {_name(of)}.{attempts}"
    texts = {
        BETTER: f"{where}, {candidate} beat {control}{',' * (',' in control)} by {_gain(of).removeprefix('+')}.",
        WORSE: f"{where}, {candidate} lost to {control}: {_gain(of)}.",
        NO_EFFECT: f"{where}, {candidate} had no effect beyond {control}: {_gain(of)}.",
    }
    unsettled = f"{where}, there are too few seeds to tell {candidate} from {control}: {_gain(of)}.{_advice(of)}"
    return texts.get(of.verdict, unsettled) + attempts


def _claim_paragraph(claim: Claim) -> Paragraph:
    standing = claim.novelty.description if claim.novelty else "not a holdout: the search used this corpus"
    text = f"{claim.candidate.label} was tested on {claim.subject}. {standing[:1].upper()}{standing[1:]}."
    if (attempt := claim.comparisons[0].attempt) > 1:
        text += f" This text had seen {counted(attempt - 1, 'earlier attempt')}."
    points = [_point(of) for of in claim.comparisons]
    if split := claim.split:
        total, tuning, scheduling = (_nats(part, "+") for part in astuple(split))
        points.append(
            f"Over the best static rate under the protocol's optimizer, it gains {total} nats. Tuning the optimizer "
            f"gives {tuning}, and scheduling adds {scheduling}."
        )
    return Paragraph(text, points)


def _claim_paragraphs(findings: Findings) -> Iterator[Paragraph]:
    for tested in findings.tested:
        if tested.pooled:
            yield Paragraph(f"{tested.label}, pooled over {tested.pooled[0].model}:", [*map(_point, tested.pooled)])
        yield from map(_claim_paragraph, tested.claims)
    if claims := findings.claims:
        # A user's function may return no separate loss for the claim.
        if any(run.claim == run.final < math.inf for of in claims for run in of.candidate.runs.values()):
            data = "but the validation data is that on which rates were chosen"
        elif any(claim.comparisons[0].attempt > 1 for claim in claims):
            data = "but later attempts were made knowing the earlier results on the same validation data"
        else:
            data = "or on that validation data"
        yield Paragraph(
            "A gain is the control's final validation loss less the candidate's, on paired seeds. Each control was "
            f"tuned on other seeds. Nothing was chosen on the seeds of a claim, {data}. An interval covers seed noise "
            "in these cells, not other corpora, and is not corrected for the number of cells or attempts."
        )


def _run_point(name: str, listed: Sequence[Series]) -> str:
    series = ranked(listed)
    static = best_static(series)
    best = next((of for of in series if not of.schedule.is_static and not of.diverged), None)
    if series[0].diverged:
        return f"{name}: every schedule diverged."
    if not (static and best and (gains := best.gains_over(static))):
        return f"{name}: the lowest final loss was {series[0].loss:.4f} nats, from {series[0].label}."
    gain, rate = fmean(gains), static.schedule.dropout[0]
    wins = f"ahead on {sum(of > 0 for of in gains)} of {counted(len(gains), 'seed')}"
    rates = [of.schedule.dropout[0] for of in series if of.schedule.is_static]
    edge = " That rate is at the edge of those tried, so a gain may be overstated."
    return (
        f"{name}: {best.label} ended at {best.loss:.4f} nats, {_nats(abs(gain))} "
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
    if findings.frozen and not findings.is_frozen_tested:
        text += " A formula was fitted, but there is no evidence yet that it helps. Test it with the holdout command."
    return Paragraph(text)


def _headline(findings: Findings, run_cells: Sequence[CellResults]) -> str:
    if findings.tested:
        first = findings.tested[0]
        is_earlier = findings.frozen and findings.frozen.formula != first.formula
        usual = {"joint": "the joint schedule", "formula": "an earlier formula" if is_earlier else "the formula"}
        return _claims_headline(first, usual.get(first.claims[0].comparisons[0].candidate, first.label))
    if findings.frozen:
        return "A formula was fitted, but it has not been tested on held-out text."
    if findings.searches:
        return "Schedules were searched, but none has been tested on held-out text."
    if run_cells:
        names = {series.label for cell in run_cells for series in cell.with_role("run")}
        return f"{counted(len(names), 'schedule')} trained, with nothing held out."
    return "There is no result yet." if findings.cells else "No run has finished yet."


def reach_verdict(findings: Findings) -> Verdict:
    paragraphs = list(_claim_paragraphs(findings))
    if findings.searches:
        paragraphs.append(_search_paragraph(findings))
    if run_cells := [cell for cell in findings.cells if cell.with_role("run")]:
        groups = {name: group for cell in run_cells for name, group in cell.paired_groups("run").items()}
        apart = " Those that share no seed are not compared." * (len(groups) > len(run_cells))
        text = (
            f"Given schedules are compared on the seeds that they share.{apart} The best of them and the best static "
            "rate were chosen on the seeds and validation text that they are scored on, so a gain here is no claim."
        )
        paragraphs.append(Paragraph(text, [_run_point(*named) for named in groups.items()]))
    finals = [run.final for cell in findings.cells for series in cell.series for run in series.runs.values()]
    if n_diverged := sum(not math.isfinite(loss) for loss in finals):
        paragraphs.append(Paragraph(f"{n_diverged:,} of {counted(len(finals), 'run')} diverged."))
    return Verdict(_headline(findings, run_cells), paragraphs)
