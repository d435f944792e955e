"""The `inspect` command as functions. `runs` is one or two weights files, or a folder that holds one or two."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dropout_decay.base.errors import InputError
from dropout_decay.model.inspection.settings import Probing, Sampling
from dropout_decay.model.inspection.text import as_trained
lazy from dropout_decay.data.readers.labelled import given_examples, read_examples
lazy from dropout_decay.model.inspection.attention import AttentionReport, watch_attention
lazy from dropout_decay.model.inspection.probe import ProbeReport, probe
lazy from dropout_decay.model.inspection.reader import Reader, find_runs
lazy from dropout_decay.model.inspection.sampling import SampleReport, sample
lazy from dropout_decay.model.inspection.tokens import TokensReport, score_tokens
lazy from dropout_decay.model.kept import load_model

Runs = str | Path | Sequence[str | Path]


def _readers(runs: Runs) -> list[Reader]:
    paths = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)]
    return [Reader(load_model(path)) for path in find_runs(paths)]


def _some_text(text: str) -> str:
    if not (text := as_trained(text)):
        raise InputError("The text is empty. Give at least one character.")
    return text


def inspect_tokens(text: str, runs: Runs) -> TokensReport:
    """How byte-pair encoding cuts `text`, with each token's id and loss."""
    text = _some_text(text)
    return score_tokens(_readers(runs), text)


def inspect_sample(prompt: str, runs: Runs, **settings: Any) -> SampleReport:
    """Continue `prompt`, a token at a time. The settings are `length`, `temperature`, `top_k` and `seed`."""
    prompt, sampling = as_trained(prompt), Sampling(**settings)
    return sample(_readers(runs), prompt, sampling)


def inspect_attention(text: str, runs: Runs, *, out: str | Path | None = None) -> AttentionReport:
    """Each layer's and head's attention between the tokens of `text`. A notebook shows the page; `out` saves it."""
    text = _some_text(text)
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out names the page, so it must end in .html, which {out} does not.")
    report = watch_attention(_readers(runs), text)
    return report if out is None else report.save(Path(out).expanduser())


def inspect_probe(examples: str | Path | Iterable[Sequence[object]], runs: Runs, **settings: Any) -> ProbeReport:
    """Held-out accuracy by layer of a linear classifier, beside a shuffled-label control.

    `examples` is a file, or tuples of a text, a label and perhaps a group. The settings are `pooling` and `seed`,
    and for a file `text_column`, `label_column`, `group_column` and `encoding`.
    """
    probing = Probing(**settings)
    if isinstance(examples, str | Path):
        labelled = read_examples(Path(examples).expanduser(), **probing.model_dump(exclude={"pooling", "seed"}))
    else:
        labelled = given_examples(examples)
    return probe(_readers(runs), labelled, probing)
