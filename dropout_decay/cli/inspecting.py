"""The `inspect` command: its flags, and its results in a terminal."""

import argparse
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from dropout_decay.base.errors import InputError
from dropout_decay.cli.formatting import table
from dropout_decay.inspecting import inspect_attention, inspect_probe, inspect_sample, inspect_tokens
from dropout_decay.model.inspection.settings import Probing, Sampling
from dropout_decay.model.inspection.text import MOST_CHARACTERS
from dropout_decay.studies.displayable import to_json

DEFAULT_PAGE = "attention.html"
# Each view's function, and the flags that it takes.
_VIEWS: dict[str, tuple[Callable[..., Any], Collection[str]]] = {
    "tokens": (inspect_tokens, ()),
    "sample": (inspect_sample, Sampling.model_fields),
    "attention": (inspect_attention, ("out",)),
    "probe": (inspect_probe, Probing.model_fields),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """All but `--json`, which every command has."""
    views = (
        "tokens: ids and the loss on each; sample: generation, token by token; attention: a page of every head; "
        "probe: accuracy by layer on a concept"
    )
    parser.add_argument("view", choices=_VIEWS, help=views)
    parser.add_argument("subject", metavar="TEXT", help="in quotes, or - for stdin; for probe, a file of examples")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="one or two files from --keep-weights, or their folder")
    default = {name: field.default for name, field in (Sampling.model_fields | Probing.model_fields).items()}

    sample = parser.add_argument_group("sample")
    sample.add_argument("--length", type=int, metavar="N", help=f"tokens to generate (default: {default['length']})")
    sample.add_argument("--temperature", type=float, metavar="T", help="0 takes the likeliest token (default: 1)")
    sample.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens (default: all)")
    sample.add_argument("--seed", type=int, metavar="N", help=f"also of the probe's folds (default: {default['seed']})")

    parser.add_argument_group("attention").add_argument("--out", metavar="FILE", help=f"default: {DEFAULT_PAGE}")

    probe = parser.add_argument_group("probe (the file is CSV, TSV, JSON Lines or Parquet)")
    probe.add_argument("--pooling", choices=["mean", "last"], help="an example's mean vector (default), or its last")
    probe.add_argument("--text-column", metavar="NAME", help="default: text")
    probe.add_argument("--label-column", metavar="NAME", help="default: label")
    probe.add_argument("--group-column", metavar="NAME", help="examples of one group are held out together")
    probe.add_argument("--encoding", help="default: UTF-8")


def _from_stdin() -> str:
    # Enough to pass the limit with characters of any size, and no more. A stray byte is refused later.
    return sys.stdin.buffer.read(4 * MOST_CHARACTERS + 8).decode("utf-8-sig", "surrogateescape")


def execute(flags: dict[str, Any]) -> None:
    settings = dict(flags)
    view, subject, runs = (settings.pop(name) for name in ("view", "subject", "runs"))
    as_json = settings.pop("json", False)
    function, known = _VIEWS[view]
    for name in settings:
        if name not in known:
            owners = " and ".join(other for other, (_, taken) in _VIEWS.items() if name in taken)
            raise InputError(f"inspect {view} does not take --{name.replace('_', '-')}, which is for {owners}.")
    if view == "attention":
        settings.setdefault("out", DEFAULT_PAGE)
    report = function(_from_stdin() if subject == "-" and view != "probe" else subject, runs, **settings)
    if as_json:
        if view == "attention":
            listed = [replace(run, weights=run.weights.astype(float).round(8).tolist()) for run in report.runs]
            report = replace(report, runs=listed)
        print(to_json(report))
        return
    for section in report.sections():
        print(section.caption)
        if section.headings:
            table(section.headings, section.rows)
        elif not section.caption.startswith("Note:"):
            print(section.passage + "\n" if section.passage else "")
    if view == "attention":
        print(f"Open in a browser: {report.page}")
