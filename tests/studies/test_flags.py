"""Every flag of every command applies, or is refused."""

import argparse
import inspect

import pytest

from dropout_decay import InputError, Protocol, api, load_study, run_search
from dropout_decay.cli.arguments import _build_parser, parse_arguments
from dropout_decay.cli.main import _COMMANDS
from dropout_decay.studies.config.overrides import resolve
from dropout_decay.studies.config.placement import Placement

PROTOCOL_FLAGS = {
    **{name: "7" for name in Protocol.model_fields if name != "model"},
    **{"stream_token_caps": "100 900", "vocab_size": "333", "val_tokens": "777", "lr": "0.07", "sampling": "epochs"},
}
# A value for each, and the flags that it needs.
OTHER_FLAGS = {
    **{"corpus": "other.txt", "use_cached_data": "", "encoding": "latin-1", "text_column": "body", "keep_order": ""},
    **{"trials": "7", "minutes": "7", "batch": "7", "seed": "7", "sampler": "tpe", "start": "default"},
    **{"holdout_corpus": "other.txt", "models": "1x2x8", "seeds": "7", "dropout_rates": "0.7", "formulas": "default"},
    **{"anchor_decays": "a:200=0.1,400=0,1600=0", "max_seeds": "7 --seeds auto", "least_gain": "0.7"},
    **{"selection_seeds": "7"},
}
STUDY_COMMANDS = {"calibrate": "calibrate", "search": "search", "holdout": "holdout"}
STUDY_COMMANDS |= dict.fromkeys(("run", "schedule", "prepare"), "run")
# These choose what is done or printed, or have tests of their own.
OF_THE_PROGRAM = {"help", "json", "plugin", "dry_run", "print_toml", "study", "formula", "mode", "tokenizer"}
PARSERS = _build_parser()[1]


def flags_of(command):
    return {action.dest for action in PARSERS[command]._actions if not isinstance(action, argparse._HelpAction)}


def resolved(command, study, words):
    places = {"holdout": ["default", "--study"], "schedule": ["default", "--study"], "prepare": ["--study"]}
    flags = parse_arguments([command, *places.get(command, []), "unread", *words.split()])
    given = {name: value for name, value in flags.items() if name not in ("command", "study", "formula")}
    return resolve(STUDY_COMMANDS[command], study, **given).study


def protocols(command, study):
    searched = [study._cell_protocol(number) for number in range(len(study.cells))]
    by_command = {"search": searched, "holdout": study.holdout_protocols()}
    return (by_command | {"calibrate": searched + study.holdout_protocols()}).get(command, study.run_protocols())


def what_it_uses(command, study):
    tables = {"search": [study.search], "holdout": [study.holdout], "calibrate": [study.search, study.holdout]}
    corpora = study.holdout_cells() if command == "holdout" else [study.open_corpus()]
    return corpora, protocols(command, study), tables.get(command, [study.run])


@pytest.mark.parametrize("command", STUDY_COMMANDS)
@pytest.mark.parametrize("name", PROTOCOL_FLAGS)
@pytest.mark.parametrize("place", ["protocol", "cell", "holdout"])
def test_a_protocol_flag_reaches_every_cell_or_is_refused(tiny, command, name, place):
    study = load_study(tiny).replace(cells=({"model": "1x2x16"}, {"model": "1x2x48"}))
    own = {name: getattr(study.protocol, name) or {"sampling": "replacement"}.get(name, 3)}
    if place == "cell":
        study = study.replace(cells=(study.cells[0], study.cells[1] | own))
    if place == "holdout":
        study = study.replace(holdout=study.holdout.replace(protocol=own))
    words = f"--{name.replace('_', '-')} {PROTOCOL_FLAGS[name]}"
    if place == "cell" and command in ("search", "calibrate"):
        with pytest.raises(InputError, match=rf"sets its own {name} \(#2\)"):
            resolved(command, study, words)
    else:
        wanted = getattr(resolved("run", study, words).protocol, name)
        assert wanted != own[name]
        assert {getattr(of, name) for of in protocols(command, resolved(command, study, words))} == {wanted}


@pytest.mark.parametrize("command", STUDY_COMMANDS)
def test_every_other_flag_changes_what_its_command_uses(tiny, command):
    study = load_study(tiny)
    parameters = inspect.signature(_COMMANDS[command][0]).parameters
    for name in flags_of(command) - {*PROTOCOL_FLAGS, *OF_THE_PROGRAM, *Placement.model_fields, *parameters}:
        value, _, needed = OTHER_FLAGS[name].partition(" ")
        without, given = (
            resolved(command, study, f"{needed} {of}") for of in ("", f"--{name.replace('_', '-')} {value}")
        )
        assert what_it_uses(command, given) != what_it_uses(command, without), name


@pytest.mark.parametrize("command", ["fit", "status", "report", "dashboard", "cache", "doctor"])
def test_the_other_commands_hand_each_flag_to_a_parameter_of_its_own(command):
    assert flags_of(command) - OF_THE_PROGRAM == set(inspect.signature(getattr(api, command)).parameters)


@pytest.mark.parametrize(
    ("command", "changes", "words", "message"),
    [
        ("search", {"search": {"knobs": {"lr": [1e-3, 1e-2]}}}, "--lr 0.1", "sets lr for every trial"),
        ("search", {"search": {"knobs": {"weight_decay": {}}}}, "--weight-decay 1", "for every trial"),
        ("run", {"run": {"schedules": {"a": {"dropout": [0, 0, 0], "lr": 1}}}}, "--lr 0.1", "every schedule sets"),
        ("search", {}, "--sampler grid --start default", "a grid has no start"),
        ("holdout", {}, "--max-seeds 8", "budget of --seeds auto"),
        ("run", {}, "--heartbeat-seconds 5", "no workers"),
        ("run", {}, "--use-cached-data --keep-order", "already made"),
        ("prepare", {}, "--corpus python-docs --encoding latin-1", "named corpus"),
    ],
)
def test_a_flag_that_would_change_nothing_is_refused(tiny, command, changes, words, message):
    with pytest.raises(InputError, match=message):
        resolved(command, load_study(tiny).replace(**changes), words)


def test_a_smaller_budget_does_not_pass_the_old_trials_off_as_its_own(tiny, tmp_path):
    study = load_study(tiny).replace(cells=(), search={"leaders": 0})
    run_search(study, stage_steps=1, trials=5, output_dir=tmp_path)
    with pytest.raises(InputError, match="already has 5 trials"):
        run_search(study, stage_steps=1, trials=4, output_dir=tmp_path)
