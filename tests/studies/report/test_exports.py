import csv
import io
import math
import random
import re
import shutil
import string
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from dropout_decay import InputError
from dropout_decay.base import latex, markdown
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.rows import CellRow
from dropout_decay.studies.commands.report import write_report
from dropout_decay.studies.report.table import TEXT, Table
from tests.browser import needs_chromium
from tests.studies.report.planted import BEST, HOSTILE, plant, statics

NAMES = [HOSTILE, "a\\|b", "*a* _b_ ~~c~~ &amp; ``", "![x](y)", "static_0.1", "<!-- x"]
TABLE = Table("t", "One & all.", {"name": TEXT, "gain": "+.2f"}, [["a_b", -0.125], ["[c]", math.inf], ["d", math.nan]])
GAINS = Table(
    "gains",
    "",
    dict.fromkeys(["corpus", "model", "text", "control"], TEXT)
    | dict.fromkeys(["gain", "low", "high", "bits/byte"], "+.4f")
    | {"wins": "d", "seeds": "d", "verdict": TEXT},
    [
        ["python-docs", "16x8x384", "held out", control, 0.0881, -0.0123, 0.1885, 0.0412, 4, 5, verdict]
        for control, verdict in [("static_off_last", "no evidence of a gain"), ("linear_decay", "better")]
    ],
)
INTERVALS = Table(
    "intervals",
    "",
    {"corpus and model": TEXT} | {f"over rival {number}": TEXT for number in range(11)},
    [[f"{corpus}/4×4×128", *["+26 ± 9*", "−126 ± 31"] * 5, "-3 ± 12"] for corpus in ("tinystories", "wikitext-103")],
)
LONG = Table(
    "long",
    "",
    {"name": TEXT, "rates": ".3f", "W" * 40: TEXT} | {f"tokens sampled by stage {number}": ",d" for number in range(9)},
    [
        [name, tuple(rate / 40 for rate in range(30)), "ok " * 60, *[10**11] * 9]
        for name in (HOSTILE, "x" * 300, "日本")
    ],
)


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
        r"{\normalsize\frenchspacing\setlength{\tabcolsep}{6pt}%",
        r"\noindent\begin{tabular}{@{}lr@{}}",
        r"\toprule",
        r"name & gain \\",
        r"\midrule",
        r"a\_b & $-$0.12 \\",
        r"{[}c{]} & diverged \\",
        r"d &  \\",
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    lines = Table("t", "a\n\\input{x}", {"name": TEXT}, [["\\input{x} 5% $&#^~\n\n--"]]).to_latex().splitlines()
    assert lines[1].startswith(r"{\normalsize")
    assert lines[6] == r"\textbackslash{}input\{x\} 5\% \$\&\#\textasciicircum{}\textasciitilde{} -{}- \\"


def latex_columns(table):
    """What each column of each `tabular` says from top to bottom, without its spaces."""
    bodies = table.to_latex().split(r"\toprule")[1:]
    parts = ([line[:-2].split(" & ") for line in body.splitlines() if line.endswith(r" \\")] for body in bodies)
    return [["".join(column).replace(" ", "") for column in zip(*lines, strict=True)] for lines in parts]


def test_latex_spells_signs_and_accents_and_gives_other_characters_by_code():
    cells = ["-26 ± 9*", "4×128 − 1", "top-1 [-0.5, -.2]", "cafe\u0301 日\x00"]
    assert Table("t", "", {"x": TEXT}, [[cell] for cell in cells]).to_latex().splitlines()[6:10] == [
        r"$-$26 $\pm$ 9{*} \\",
        r"4$\times$128 $-$ 1 \\",
        r"top-1 {[}$-$0.5, $-$.2{]} \\",
        r"caf\'{e} {[}U+65E5{]}{[}U+0000{]} \\",
    ]


@pytest.mark.parametrize(("table", "n_parts"), [(GAINS, 1), (INTERVALS, 1), (LONG, 6)])
def test_a_wide_latex_table_is_set_smaller_and_wrapped_and_loses_nothing(table, n_parts):
    source, parts = table.to_latex(), latex_columns(table)
    assert re.search(r"\\(footnote|script)size", source) and r"\addlinespace" in source and len(parts) == n_parts
    columns = zip(table.columns, *table.cells, strict=True)
    first, *others = ["".join(map(latex.escape, column)).replace(" ", "") for column in columns]
    assert [part[0] for part in parts] == [first] * n_parts
    assert [column for part in parts for column in part[1:]] == others


def random_table(rng):
    def text():
        letters = rng.choice([string.printable, "MWm", "il.,' ", "abc_-/ ", "0123456789±×−", "éíÅçß…→\u2013—≤√∞·日"])
        return "".join(rng.choices(letters, k=rng.choice([1, 4, 9, 20, 70])))

    columns = {text(): TEXT for _ in range(rng.randint(1, 14))}
    return Table("t", text(), columns, [[text() for _ in columns] for _ in range(rng.randint(0, 2))])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_every_latex_table_fits_a_default_article(calibrated, tmp_path):
    rng = random.Random(0)
    sources = [path.read_text(encoding="utf-8") for path in write_report(calibrated, ["tex"]).tables]
    sources += [table.to_latex() for table in (TABLE, GAINS, INTERVALS, LONG, *(random_table(rng) for _ in range(40)))]
    opening = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n\n".join([opening, *sources, r"\end{document}"]), encoding="ascii")
    command = ["pdflatex", "-draftmode", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=60)
    assert done.returncode == 0, done.stdout[-2000:]
    assert re.findall(r"Overfull \\hbox.*", done.stdout) == []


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
