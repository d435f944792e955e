import argparse
import io
import subprocess
import sys

import numpy as np
import pytest

from dropout_decay import InputError
from dropout_decay.cli import inspecting
from dropout_decay.inspecting import inspect_attention, inspect_probe, inspect_sample, inspect_tokens
from dropout_decay.model.run import Run
from dropout_decay.schedules.schedule import Schedule
from tests.support import strict_json

UNRULY = "<i>x</i>[bold]\x1b[2J\x9b\u202e"


@pytest.fixture
def inspect(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "concept.csv").write_text(
        "text,label\n" + "".join(f"t{n},{UNRULY * (n % 2)}b\n" for n in range(12)), encoding="utf-8"
    )
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true")
    inspecting.add_arguments(parser)

    def call(*arguments):
        inspecting.execute(vars(parser.parse_args(map(str, arguments))))
        return capsys.readouterr().out

    return call


@pytest.mark.parametrize(
    ("view", "function", "rows"),
    [
        ("tokens", inspect_tokens, "tokens"),
        ("sample", inspect_sample, "tokens"),
        ("attention", inspect_attention, "heads"),
        ("probe", inspect_probe, "layers"),
    ],
)
def test_unlike_runs_as_tables_json_a_frame_and_a_notebook_cell(inspect, pair, odd, tmp_path, view, function, rows):
    named = pair.save(tmp_path / "a.safetensors", run=Run(Schedule(UNRULY, (0.1,)), 1), corpus=UNRULY)
    subject, runs = "concept.csv" if view == "probe" else UNRULY + pair.text[:30], [named, odd.folder]
    printed = inspect(view, subject, *runs)
    assert r"A: <i>x</i>[bold]\x1b[2J\u009b\u202e (dropout 0.1)" in printed and "3x3x24" in printed
    assert printed.replace("\n", "").replace("\t", "").isprintable()

    found, report = strict_json(inspect(view, subject, *runs, "--json")), function(subject, runs)
    assert [run["origin"]["schedule"] for run in found["runs"]] == [UNRULY, "static_0.1"]
    assert list(report.frame().groupby("run").size()) == [len(run[rows]) for run in found["runs"]]
    cell = report._repr_html_()
    assert "3x3x24" in cell and "<i>" not in cell


def test_alike_tokens_share_a_table_and_unlike_ones_do_not(inspect, pair, odd):
    assert "B − A" in inspect("tokens", pair.text[:40], pair.folder)
    apart = inspect("tokens", pair.text[:40], pair.paths[0], odd.folder)
    assert "B − A" not in apart and "compare bits per byte" in apart


def test_attention_writes_its_page_and_gives_its_weights(inspect, pair, tmp_path):
    assert "attention.html" in inspect("attention", "a b", pair.folder)
    found = strict_json(inspect("attention", "a b", pair.folder, "--out", "pages/mine.html", "--json"))
    assert (tmp_path / found["page"]).read_bytes() == (tmp_path / "attention.html").read_bytes()
    expected = inspect_attention("a b", pair.folder).runs[1].weights
    np.testing.assert_allclose(found["runs"][1]["weights"], expected, atol=1e-8)


def test_attention_replaces_only_its_own_page(inspect, pair, tmp_path):
    page, theirs = tmp_path / "attention.html", "<!doctype html><title>Attention</title>My notes"
    page.touch()
    inspect("attention", "a b", pair.folder)
    inspect("attention", "c d e", pair.folder)
    assert page.read_text(encoding="utf-8") == inspect_attention("c d e", pair.folder).to_html()
    page.write_text(theirs)
    (tmp_path / "folder.html").mkdir()
    for flags in ([], ["--out", page], ["--out", "folder.html"]):
        with pytest.raises(InputError, match="exists and is not an attention page"):
            inspect("attention", "a b", pair.folder, *flags)
    assert page.read_text() == theirs


def test_text_comes_from_stdin_or_after_two_dashes(inspect, pair, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("-é\r\nb".encode("utf-8-sig"))))
    assert inspect("tokens", "-", pair.folder) == inspect("tokens", "--", "-é\nb", pair.folder)


@pytest.mark.parametrize(
    ("view", "flags", "message"),
    [
        ("tokens", ["--top-k", 3], "does not take --top-k, which is for sample"),
        ("sample", ["--temperature", -1], "temperature: should be greater than or equal to 0"),
        ("sample", ["--top-k", 0], "top_k: should be greater than 0"),
        ("sample", ["--length", 10_001], "10000"),
        ("attention", ["--out", "concept.csv"], "must end in .html"),
        ("attention", ["--out", "concept.csv/page.html"], "Cannot write"),
        ("probe", ["--encoding", "klingon"], "not a text encoding"),
    ],
)
def test_a_wrong_flag_is_explained(inspect, pair, view, flags, message):
    with pytest.raises(InputError, match=message):
        inspect(view, "concept.csv", pair.folder, *flags)


def test_the_flags_import_nothing_heavy():
    code = "import sys, dropout_decay.cli.inspecting; print({'numpy', 'torch', 'jinja2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
