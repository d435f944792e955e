import subprocess
import sys

import pytest

from dropout_decay import InputError, prepare, run
from dropout_decay.model.gpt.stack import Stack
from tests.support import TINY_STUDY, made_up_text, strict_json


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dropout-rates 1.0", "should be less than 1, not 1.0"),
        ("--dropout-rates -0.1", "greater than or equal to 0"),
        ("--dropout-rates nan", "finite number"),
        ("--dropout-rates", "nothing to run"),
        ("--anchor-decays a:200=0.1,400=nan,1600=0", "at least 0 and below 1, not nan"),
        ("--anchor-decays a:200=0.1,500=0.1,1600=0", "caps are [200, 400, 1600]"),
        ("--anchor-decays 0.3,0.2", "Write NAME:CAP=RATE"),
        ("--anchor-decays a:200=0,400=0,1600=0 a:200=0.1,400=0,1600=0", "Two schedules are called a"),
        ("--stream-token-caps 400 300", "must rise"),
        ("--stage-steps 5 5", "one for each of 3 stages"),
        ("--stage-steps 5 --epochs 2", "not both"),
        ("--epochs 0.001", "steps a stage"),
        ("--stream-token-caps 16 400", "must exceed block_size"),
        ("--stream-token-caps 200 10000000", "too short by 9,9"),
        ("--models 2x4x36", "even size"),
        ("--models big", "LAYERSxHEADSxWIDTH"),
        ("--models 1x2x16 1x2x16", "names a model twice"),
        ("--models 400x64x16384", "GiB free"),
        ("--seeds 1 1", "repeats a seed"),
        ("--stage-steps 0", "stage_steps: should be greater than 0"),
        ("--stage-steps 1000001", "less than or equal to 1000000"),
        ("--lr inf", "finite number"),
        ("--val-tokens 20", "at least 34"),
        ("--device cuda:99", "not available"),
        ("--corpus absent.txt", "absent.txt"),
        ("--corpus x.txt --use-cached-data", "not both"),
        ("--formulas absent.json", "Cannot read the formula"),
        ("--stage-stpes 5", "Did you mean '--stage-steps'"),
    ],
)
def test_bad_flags_exit_2_before_anything_is_written(cli, tiny, tmp_path, flags, message):
    assert message in cli("run", tiny, *flags.split(), status=2)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", ["search", "calibrate"])
def test_a_flag_that_every_cell_would_ignore_is_refused(cli, command):
    assert "sets its own stage_steps" in cli(command, "quick", "--stage-steps", 5, status=2)
    assert "batch_size = 5" in cli(command, "quick", "--batch-size", 5, "--print-toml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size", "batchsize", "unknown key 'batchsize'. Did you mean 'batch_size'?"),
        ("[search]", "[serach]", "Did you mean 'search'?"),
        ("{ stage_steps", "{ steps_stage", "cells #2: unknown key"),
        ("{ stage_steps = 30 }", "{ lr = 0.1 }", "Vary steps per stage"),
        ("{ stage_steps = 30 }", "{}", "cells are the same"),
        ("trials = 8", "trials = 8.5", "trials: should be a valid integer"),
        ("trials = 8", "trials = true", "should be a number, not True"),
        ("trials = 8", "trials =\u00a08", r"Mend this line: 'trials =\xa08'"),
        ("trials = 8", "trials = 2", "at least 4 trials"),
        ("trials = 8", 'family = "static"', "Static rates cannot"),
        ("trials = 8", "trials = ", "line 19"),
        ("second.txt", "absent.txt", "absent.txt"),
        pytest.param("cells =", f"a = {'[' * 2000}{']' * 2000}\ncells =", "nested more than 32", id="deep"),
        pytest.param("cells = [{}", f"cells = [{{lr = {'[' * 200}{']' * 200}}}", "nested more than 32", id="less deep"),
        pytest.param("cells =", f"{'a.' * 50_000}a = 1\ncells =", "nested more than 32", id="dotted"),
        pytest.param("trials = 8", f"trials = {'9' * 5000}", "over 100 digits", id="long"),
        pytest.param("trials = 8", f"trials = 0x{'f' * 5000}", "over 100 digits", id="hexadecimal"),
        ("cells =", "format_version = 2\ncells =", "format version 2"),
    ],
)
def test_a_bad_study_file_is_refused_before_training(cli, workspace, tmp_path, monkeypatch, old, new, message):
    monkeypatch.delattr(Stack, "train")
    (workspace / "bad.toml").write_text(TINY_STUDY.replace(old, new), encoding="utf-8")
    assert message in cli("calibrate", workspace / "bad.toml", status=2)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("calibrate quikc", "Did you mean 'quick'?"),
        ("calibrate wide", "with `run`"),
        ("run", "No corpus is given"),
        ("status .", "not an output folder"),
        ("dashboard .", "has no study.db"),
        ("fit absent.csv --out formula.json", "absent.csv"),
        ("fit results.csv --out results.csv", "must name a .json file"),
    ],
)
def test_other_mistakes_exit_2(cli, command, message):
    assert message in cli(*command.split(), status=2)


def test_a_misspelt_keyword_is_answered_with_the_right_one():
    with pytest.raises(InputError, match="Did you mean 'output_dir'"):
        run("quick", outputdir="x")


def test_prepare_and_holdout_print_their_json_and_tables(cli, tiny, workspace):
    flags = ["--study", tiny, "--corpus", workspace / "third.txt"]
    prepared = strict_json(cli("prepare", *flags, "--json"))
    assert (prepared["train_tokens"], prepared["val_tokens"]) == (1600, 3000)
    assert prepared["fingerprint"] in cli("prepare", *flags)
    held_out = ["holdout", "published", *flags, "--stage-steps", 2, "--seeds", 7, "--output-dir", "out"]
    comparison = strict_json(cli(*held_out, "--json"))["comparisons"][0]
    assert (comparison["control"], comparison["seeds"], comparison["low"]) == ("best_static", 1, None)
    assert "too few seeds: about" in cli(*held_out)
    assert "third/1x2x32/200/2" in cli("status", "out")


def test_doctor_gives_a_verdict(cli):
    out = cli("doctor")
    assert "Verdict: this device trains correctly." in out
    assert "plain PyTorch loop" in out


@pytest.mark.parametrize("command", ["--help", "schedule published", "status ."])
def test_commands_that_do_not_train_import_nothing_heavy(calibration, command):
    finished = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dropout_decay", *command.split()],
        cwd=calibration.output_dir,
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "optuna", "numpy", "pandas", "scipy", "pyarrow"}


def test_numbers_typed_as_text_give_the_same_study(cli, tiny, workspace):
    quoted = TINY_STUDY.replace("= 30 }", '= "30" }').replace("trials = 8", 'trials = "8"')
    (workspace / "quoted.toml").write_text('name = "tiny"\n' + quoted)
    assert cli("calibrate", workspace / "quoted.toml", "--print-toml") == cli("calibrate", tiny, "--print-toml")


def test_progress_never_reads_done_while_work_is_left_and_goes_on_after_a_resume(tiny, tmp_path, capsys):
    for seeds, share in [([1], 0), ([1, 2], 50)]:
        run(tiny, dropout_rates=[0.1], seeds=seeds, stage_steps=100, output_dir=tmp_path)
        assert f"job {share}% done" in capsys.readouterr().err.splitlines()[0]


def test_a_folder_says_how_much_of_it_was_read_and_how_to_leave_a_file_out(cli, tiny, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "Icon\r").write_bytes(b"\x00\xff\x00")
    for number in range(40):
        (folder / f"note {number}.txt").write_text(made_up_text(number))
    assert " of 40 files, by name, were enough" in prepare(tiny, corpus=folder, keep_order=True).notes[-1]
    (folder / "budget.csv").write_text("item,cost\ntea,3\n")
    assert "'FOLDER/**/*.txt'" in cli("prepare", "--study", tiny, "--corpus", folder, status=2)


def test_prepare_and_the_report_say_which_order_was_used_and_how_much_was_set_aside(cli, tiny, calibration):
    printed = strict_json(cli("prepare", "--study", tiny, "--keep-order", "--json"))
    assert (printed["order"], printed["set_aside_tokens"]) == ("kept", 0)
    assert "first: The documents were mixed" in (calibration.output_dir / "report.html").read_text(encoding="utf-8")
    for preset in ("wikitext103", "tinystories", "tinystories-low", "model-size", "deep-narrow", "wide"):
        assert "keep_order = true" in cli("run", preset, "--print-toml")
    assert "keep_order = false" in cli("run", "wide", "--no-keep-order", "--print-toml")
