import csv
import io
import math
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from dropout_decay import InputError
from dropout_decay.base import markdown
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.rows import CellRow
from dropout_decay.studies.commands.report import write_report
from dropout_decay.studies.report.table import TEXT, Table
from tests.browser import needs_chromium
from tests.studies.report.planted import BEST, HOSTILE, plant, statics

NAMES = [HOSTILE, "a\\|b", "*a* _b_ ~~c~~ &amp; ``", "![x](y)", "static_0.1", "<!-- x"]
TABLE = Table("t", "One & all.", {"name": TEXT, "gain": "+.2f"}, [["a_b", -0.125], ["[c]", math.inf], ["d", math.nan]])


def markdown_cells(text):
    """Those of the table's body, as lists of tokens."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    return [tokens[at + 1].children for at, token in enumerate(tokens) if token.type == "td_open"]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_stays_text_in_markdown(name):
    cell, other = markdown_cells(Table("t", "", {"name": TEXT, "n": "d"}, [[name, 1]]).to_markdown())
    assert [(token.type, token.content) for token in (*cell, *other)] == [("text", name), ("text", "1")]
    cell, other = markdown_cells(markdown.table(["name", "n"], [[markdown.code(name), "1"]]))
    assert [token.type for token in cell] == ["code_inline"] and other[0].content == "1"


def test_a_name_stays_text_in_csv_and_a_number_keeps_its_digits():
    table = Table("t", "", {"name": TEXT, "gain": ".1f"}, [[HOSTILE, -0.123456], ['a,"b"\nc', math.nan]])
    assert list(csv.reader(io.StringIO(table.to_csv())))[1:] == [[f"'{HOSTILE}", "-0.123456"], ['a,"b"\nc', ""]]


def test_latex_is_a_booktabs_table_in_which_a_name_stays_text():
    assert TABLE.to_latex().splitlines()[1:] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"name & gain \\",
        r"\midrule",
        r"a\_b & $-$0.12 \\",
        r"{[}c{]} & diverged \\",
        r"d &  \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    lines = Table("t", "a\n\\input{x}", {"name": TEXT}, [["\\input{x} 5% $&#^~\n\n--"]]).to_latex().splitlines()
    assert lines[1].startswith(r"\begin")
    assert lines[5] == r"\textbackslash{}input\{x\} 5\% \$\&\#\textasciicircum{}\textasciitilde{} -{}- \\"


def test_each_table_gets_its_own_file_whatever_the_cells_are_called(tmp_path):
    for corpus in ("../日本", "../中国", "x" * 300, "\udcff"):
        ledger = plant(tmp_path, [], corpus="other")
        ledger.add(replace(ledger.all(CellRow)[0], key=ascii(corpus), name=corpus))
        plant(tmp_path, statics(0.1), corpus=ascii(corpus))
    files = write_report(tmp_path, ["csv", "md", "tex"])
    assert len(files.tables) == 4 * 2 * 3
    assert sorted(files.tables) == sorted((tmp_path / "exports").iterdir())


def test_the_stage_table_gives_passes_and_tokens_per_parameter(tmp_path):
    plant(tmp_path, statics(0.1))
    with write_report(tmp_path, ["csv"]).tables[-1].open(newline="") as file:
        row = list(csv.DictReader(file))[2]
    assert (float(row["passes in stage"]), float(row["sampled/unique"])) == (51_200 / 8000, 153_600 / 8000)
    assert float(row["tokens/param"]) == 153_600 / 229_376 == pytest.approx(20 * float(row["of Chinchilla's 20"]))


@needs_chromium
def test_figures_export_as_svg_and_pdf(tmp_path, monkeypatch):
    plant(tmp_path, [Schedule("<b>$a$</b> &", BEST)])
    monkeypatch.setattr("dropout_decay.studies.report.cell_figures.curves", lambda *arguments: None)
    svg, pdf = write_report(tmp_path, ["svg", "pdf"]).figures
    assert {"<b>$a$</b> &", "Dropout rate"} <= set(ElementTree.parse(svg).getroot().itertext())
    assert pdf.read_bytes().startswith(b"%PDF")


def test_what_an_export_lacks_is_named(tmp_path, monkeypatch):
    plant(tmp_path, statics(0.1))
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "absent"))
    with pytest.raises(InputError, match="needs Chrome or Chromium"):
        write_report(tmp_path, ["svg"])
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(InputError, match=r"dropout-decay\[export\]"):
        write_report(tmp_path, ["pdf"])
    assert (tmp_path / "report.html").is_file()
