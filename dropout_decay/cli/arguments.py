"""The commands and their flags. Each flag's destination is a keyword of the function that it calls."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from dropout_decay.base.errors import InputError, suggestion, without_passwords
from dropout_decay.cli import inspecting
from dropout_decay.data.corpus import NAMED_CORPORA
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.formula.frozen import SHIPPED
from dropout_decay.schedules.formula.terms import TERMS
from dropout_decay.search.settings import SAMPLERS
from dropout_decay.studies.config.study import preset_names
lazy from dropout_decay.base.versions import versions

_LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}
_MAYBE_EMPTY_LIST: dict[str, Any] = {"nargs": "*", "action": "extend"}
_STORAGE = "postgresql://USER@HOST/DATABASE"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_passwords(message))


class _ShowVersions(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *others: Any, **named: Any) -> None:
        print(", ".join(f"{name} {version}" for name, version in versions().items()))
        parser.exit()


def _add_protocol(parser: Parser, *, models: bool = True) -> None:
    group = parser.add_argument_group("protocol (by default the study's, or else the reference one shown)")
    for name, field in Protocol.model_fields.items():
        flag, default = "--" + name.replace("_", "-"), field.default
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        text = f"{field.description}{'' if default is None else f' ({shown})'}"
        if name == "model":
            if models:
                group.add_argument("--models", metavar="MODEL", help=text, **_LIST)
        elif name == "sampling":
            group.add_argument(flag, choices=["replacement", "epochs"], help=text)
        elif isinstance(default, tuple) or name == "stage_steps":
            group.add_argument(flag, type=int, nargs="+", metavar="N", help=text)
        else:
            group.add_argument(flag, type=float if name == "epochs" else type(default or 0), metavar="N", help=text)


def _add_corpus(parser: Parser, several: str = "read as one corpus") -> None:
    group = parser.add_argument_group("corpus")
    kinds = f"files, folders or globs, {several}; or {', '.join(NAMED_CORPORA)}"
    group.add_argument("--corpus", "--corpus-glob", metavar="SOURCE", help=kinds, **_LIST)
    group.add_argument("--use-cached-data", action="store_true", help="read the tokens that --cache-dir holds")
    group.add_argument(
        "--cache-dir", metavar="DIR", help="for tokens and trained stages (default: the user's cache folder)"
    )
    group.add_argument("--encoding", help="of text files (default: UTF-8)")
    group.add_argument("--text-column", metavar="NAME", help="the column of documents (default: text)")
    order_help = "take the documents as they are stored, for a real stream (default: mix them)"
    group.add_argument("--keep-order", action=argparse.BooleanOptionalAction, help=order_help)
    tokenizer_help = "a tokenizer.json, its folder or a Hub name (default: one is trained on the corpus)"
    group.add_argument("--tokenizer", metavar="SOURCE", help=tokenizer_help)


def _add_workers(parser: Parser) -> None:
    group = parser.add_argument_group("workers")
    group.add_argument("--workers", type=int, metavar="N", help="worker processes to start, over all of the devices")
    group.add_argument("--storage", metavar="URL", help=f"{_STORAGE}, for Optuna's studies")
    listen_help = "this machine's name or address, so that others can join (default: loopback; with --slurm, its name)"
    group.add_argument("--listen", metavar="HOST[:PORT]", help=listen_help)
    group.add_argument("--scheduler", metavar="ADDRESS", help="use the workers of this Dask cluster instead")
    slurm_help = "start the workers as a Slurm job array, with these options of sbatch (time is in minutes)"
    group.add_argument("--slurm", metavar="NAME=VALUE", help=slurm_help, **_MAYBE_EMPTY_LIST)
    silence_help = "the silence after which a worker's runs go to another (default: 60)"
    group.add_argument("--heartbeat-seconds", type=float, metavar="N", help=silence_help)


def _add_device(parser: Parser, several: str = "") -> None:
    parser.add_argument("--device", help=f"cpu, mps, cuda or cuda:N{several} (default: the best one present)")
    parser.add_argument("--precision", choices=["bfloat16", "float32"], help="default: bf16 where it is fast")


def _add_training(parser: Parser) -> None:
    parser.add_argument("--output-dir", metavar="DIR", help="default: a folder in outputs/; a job resumes in it")
    parser.add_argument("--cache-gib", type=float, metavar="N", help="disk budget for checkpoints (default: 10)")
    _add_device(parser, ", or several parted by commas")
    _add_workers(parser)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--dry-run", action="store_true", help="list the runs, and estimate time and memory")
    instead.add_argument("--print-toml", action="store_true", help="print the study as a file to edit")


def _build_parser() -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(prog="dropout-decay", description="Find training schedules for language models with limited data.")
    parser.add_argument(
        "--version", action=_ShowVersions, nargs=0, default=argparse.SUPPRESS, help="print the versions in use"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    study_help = f"a TOML file or a preset: {', '.join(preset_names())}"
    formula_help = f"a formula file or a shipped name: {', '.join(SHIPPED)}"

    def command(name: str, purpose: str) -> Parser:
        added = commands.add_parser(name, help=purpose, description=purpose, argument_default=argparse.SUPPRESS)
        if name != "dashboard":
            added.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
        if name not in ("status", "dashboard", "doctor", "inspect", "worker", "cache"):
            added.add_argument(
                "--plugin", action="append", metavar="FILE", help="Python that registers families or terms"
            )
        return added

    for name, purpose in {
        "calibrate": "search every cell, fit and freeze a formula, and hold it out",
        "search": "run the Optuna studies alone",
    }.items():
        searching = command(name, purpose)
        searching.add_argument("study", metavar="STUDY", help=study_help)
        searching.add_argument("--trials", type=int, metavar="N", help="the budget of each cell")
        searching.add_argument("--minutes", type=float, metavar="N", help="the budget of all the cells' trials")
        searching.add_argument("--batch", type=int, metavar="N", help="trials of each cell that train at a time")
        searching.add_argument("--start", metavar="FORMULA", help="default: published, or tuned for several knobs")
        searching.add_argument("--seed", type=int, metavar="N", help="the sampler's seed")
        searching.add_argument("--sampler", choices=SAMPLERS)
        if name == "calibrate":
            searching.add_argument("--holdout-corpus", metavar="SOURCE", help="corpora to hold out on", **_LIST)
        _add_training(searching)
        _add_corpus(searching)
        _add_protocol(searching, models=False)

    fit = command("fit", "regress a formula on results, and freeze it")
    fit.add_argument("sources", nargs="+", metavar="SOURCE", help="output folders, or Parquet or CSV tables")
    fit.add_argument("--out", required=True, metavar="FILE", help="the formula's .json file")
    form_help = f"one candidate form, from: {', '.join(TERMS)}; repeat the flag for more"
    fit.add_argument("--terms", dest="forms", nargs="+", action="append", metavar="TERM", help=form_help)
    fit.add_argument("--knobs", metavar="KNOB", help="those to fit (default: every one that the runs vary)", **_LIST)
    columns_help = "a table's own heading for one of our columns, or a heading for each stage"
    fit.add_argument("--columns", metavar="NAME=HEADING,...", help=columns_help, **_LIST)
    sizes_help = (
        "params, unique_tokens or sampled_tokens, by stage, where a table lacks them; a file's cell is its name"
    )
    fit.add_argument("--sizes", metavar="[CELL:]NAME=N,...", help=sizes_help, **_LIST)
    fit.add_argument("--encoding", help="of CSV tables (default: UTF-8)")

    holdout = command("holdout", "test candidates against tuned controls, and the first against the others")
    candidate_help = f"{formula_help}; a search's folder; a schedule of the study; or rates, as [NAME:]P,P,..."
    holdout.add_argument("formula", nargs="+", metavar="CANDIDATE", help=candidate_help)
    seeds_help = "for the claim (default: five fresh ones); auto adds seeds until the verdict is clear"
    holdout.add_argument("--seeds", metavar="N", help=seeds_help, **_LIST)
    holdout.add_argument("--max-seeds", type=int, metavar="N", help="the budget of --seeds auto (default: 16)")
    holdout.add_argument("--least-gain", type=float, metavar="NATS", help="a smaller gain is no effect (default: 0.01)")
    holdout.add_argument("--selection-seeds", type=int, metavar="N", help="seeds that tune the controls (default: 2)")
    holdout.add_argument("--dropout-rates", type=float, metavar="P", help="static rates to start from", **_LIST)
    _add_training(holdout)
    _add_corpus(holdout, "each a corpus of its own")

    run = command("run", "train given schedules, models and seeds")
    run.add_argument("study", nargs="?", metavar="STUDY", help=study_help)
    run.add_argument("--mode", choices=["locked_stream"], help="the only mode")
    run.add_argument("--seeds", type=int, metavar="N", help="default: 1 2 3", **_LIST)
    run.add_argument("--dropout-rates", type=float, metavar="P", help="static rates", **_MAYBE_EMPTY_LIST)
    run.add_argument("--anchor-decays", metavar="NAME:CAP=P,...", help="a rate for each cap", **_MAYBE_EMPTY_LIST)
    run.add_argument("--formulas", metavar="FORMULA", help=formula_help, **_MAYBE_EMPTY_LIST)
    _add_training(run)
    _add_corpus(run)
    _add_protocol(run)

    for keeping in (holdout, run):
        keeping.add_argument("--keep-weights", action="store_true", help="save the final models, for `inspect`")

    schedule = command("schedule", "print a formula's settings for a protocol")
    schedule.add_argument("formula", metavar="FORMULA", help=formula_help)
    other = schedule.add_argument_group("a model that is not ours")
    other.add_argument("--params", type=float, metavar="N", help="its parameters, embeddings included")
    sampled_help = "the tokens trained on by each stage's end, or in all; --batch-size and --block-size give its batch"
    other.add_argument("--sampled-tokens", type=float, nargs="+", metavar="N", help=sampled_help)
    _add_corpus(schedule, "read only for a formula with a difficulty term")

    prepare = command("prepare", "build a token cache")
    prepare.add_argument("--allow-short-corpus", action="store_true", help="accept fewer tokens than the last cap")
    _add_corpus(prepare)

    for reading in (holdout, schedule, prepare):
        reading.add_argument("--study", metavar="STUDY", help=f"take the protocol from {study_help}")
        _add_protocol(reading)

    command("status", "show what an output folder holds so far").add_argument("output_dir", metavar="DIR")
    report = command("report", "write an output folder's report.html, finished or not")
    report.add_argument("output_dir", metavar="DIR")
    report.add_argument("--export", metavar="FORMAT", help="figures as svg or pdf; tables as csv, md or tex", **_LIST)
    dashboard = command("dashboard", "open an output folder's studies in optuna-dashboard")
    dashboard.add_argument("output_dir", metavar="DIR")
    dashboard.add_argument("--port", type=int, metavar="N", help="default: 8080; 0 takes any free port")
    dashboard.add_argument("--storage", metavar="URL", help="only if the job's address or password is not at hand")
    inspecting.add_arguments(command("inspect", "look inside one or two kept models"))

    worker = command("worker", "train a job's runs until it ends")
    worker.add_argument("output_dir", metavar="DIR", help="the job's folder, or a copy of its join.json")
    worker.add_argument("--device", help="default: the best one present of the job's kind")
    worker.add_argument("--cache-dir", metavar="DIR", help="default: the job's if this machine sees it, or the user's")
    worker.add_argument("--cache-gib", type=float, metavar="N", help="default: the job's")

    cache = command("cache", "list what the cache folder holds, and trim it")
    cache.add_argument("--cache-dir", metavar="DIR", help="default: the user's cache folder")
    cache.add_argument("--trim", type=float, metavar="GIB", help="evict checkpoints until this much is left")
    _add_device(command("doctor", "check this device against the CPU, and time it"))
    return parser, commands.choices


def parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    """The command, and only the flags that were given."""
    parser, commands = _build_parser()
    known, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = re.findall(r"--[\w-]+", commands[known.command].format_usage())
        word = unknown[0].partition("=")[0]
        raise InputError(f"{known.command} does not take {word!r}. {suggestion(word, flags)}")
    return vars(known)
