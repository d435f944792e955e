"""Writing a LaTeX table that fits the text of a default `article`, and in which a name stays text.

The lines are broken here, so the table needs no package but booktabs, and its columns are plain `l` and `r`.
"""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

# In points. The text is 345 wide, and the rest is for kerning.
_ROOM = 340
# A longer word is cut anywhere.
_LONGEST_WORD = 70
# A cell is not made narrower than would take about this many lines, since splitting the table then reads better.
_MOST_LINES, _WIDEST_CELL = 4, 110

_SIGNS = {"±": "pm", "×": "times", "≤": "leq", "≥": "geq", "≈": "approx", "·": "cdot", "√": "surd", "∞": "infty"}
_COMMANDS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # The line break before a row would take these as its own arguments.
    **{character: f"{{{character}}}" for character in "[]*"},
    **{sign: f"$\\{name}$" for sign, name in _SIGNS.items()},
    **{letter: f"\\{name}{{}}" for letter, name in {"ß": "ss", "ø": "o", "Ø": "O", "æ": "ae", "ł": "l"}.items()},
    **{"−": "$-$", "→": r"$\to$", "…": r"\ldots{}", "\u2013": r"\textendash{}", "—": r"\textemdash{}", "\u2019": "'"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
}
# The combining marks that LaTeX's default font can set, and the command for each.
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
# Computer Modern's widths in points at size 10, rounded up.
_CHARACTERS_BY_WIDTH = {
    2.8: "!',.:;[]il|·\u2019",
    3.4: " -fjł",
    4.0: "I()rst_",
    4.5: "cez",
    5.0: "$*/0123456789?\\^`ago{}~ßø\u2013",
    5.6: '"JSbdhknpquvxy',
    7.3: "BCEFLPTZwæ",
    7.8: "&+<=>@ADHNOQRUVXYØ±×−≤≥≈",
    8.4: "#%GKm√",
    10.3: "MW→—∞",
    12.0: "…",
}
_WIDTHS = {character: width for width, characters in _CHARACTERS_BY_WIDTH.items() for character in characters}
# After a space or what joins the parts of a name, but not inside a number or an interval.
_BREAK = re.compile(r"(?<= )(?<!± )(?!±)|(?<=[_/=])(?=\w)|(?<=\w-)(?<!\de-)(?=\w)|(?<=,)(?=[^\W\d])")


@dataclass(frozen=True)
class _Style:
    size: str
    scale: float
    """Small type is wider than its size would suggest."""
    gap: int
    """Between columns, in points."""
    wraps_cells: bool = False
    stacks_intervals: bool = False


_WRAPPED = _Style("footnotesize", 0.85, 6, wraps_cells=True)
# The first that fits is taken. A heading may be stacked in any of them.
_STYLES = (
    _Style("normalsize", 1, 12),
    _Style("small", 0.925, 9),
    _Style("footnotesize", 0.85, 7),
    _WRAPPED,
    _Style("scriptsize", 0.805, 5, wraps_cells=True),
    _Style("footnotesize", 0.85, 6, wraps_cells=True, stacks_intervals=True),
    _Style("scriptsize", 0.805, 4, wraps_cells=True, stacks_intervals=True),
)


def _decomposed(character: str) -> tuple[str, str]:
    parts = unicodedata.normalize("NFD", character)
    return parts[0], parts[1:]


def _settable(character: str) -> str:
    """One that would stop pdflatex is given by its code point."""
    letter, marks = _decomposed(character)
    is_latin = letter.isascii() and letter.isalpha() and marks in _ACCENTS
    return character if character in _WIDTHS or is_latin else f"[U+{ord(character):04X}]"


def _plain(text: str) -> str:
    one_line = " ".join(unicodedata.normalize("NFC", text).split())
    return "".join(map(_settable, re.sub(r"(?<![^ (\[])-(?=\.?\d)", "−", one_line)))


def _command(character: str) -> str:
    letter, marks = _decomposed(character)
    return f"\\{_ACCENTS[marks]}{{{letter}}}" if marks else _COMMANDS.get(character, character)


def escape(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(map(_command, _plain(text))))


def _width(text: str) -> float:
    # An accent is as wide as a digit, even on a narrower letter.
    return sum(_WIDTHS.get(of) or max(5, _WIDTHS[_decomposed(of)[0]]) for of in text.rstrip())


def _fill(pieces: Sequence[str], width: float) -> list[str]:
    lines = [""]
    for piece in pieces:
        if lines[-1] and _width(lines[-1] + piece) > width:
            lines.append("")
        lines[-1] += piece
    return lines


def _words(text: str) -> list[str]:
    """The pieces between which a line may end."""
    is_number = re.fullmatch(r"[\d\W]+", text)
    longest = _WIDEST_CELL if is_number else _LONGEST_WORD
    return [piece for word in _BREAK.split(text) for piece in _fill(word, longest)]


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: Sequence[str]
    is_numeric: bool
    style: _Style

    def _paragraphs(self, text: str) -> list[str]:
        return re.split(r"(?<=\d) (?=±)", text) if self.style.stacks_intervals else [text]

    @cached_property
    def widest_cell(self) -> float:
        return max((_width(part) for cell in self.cells for part in self._paragraphs(cell)), default=0)

    @cached_property
    def narrowest(self) -> float:
        texts = [self.heading, *(part for cell in self.cells for part in self._paragraphs(cell))]
        longest_word = max(_width(word) for text in texts for word in _words(text))
        if self.style.wraps_cells:
            return max(longest_word, min(self.widest_cell / _MOST_LINES, _WIDEST_CELL))
        return max(longest_word, self.widest_cell)

    @property
    def stacked_heading(self) -> float:
        """Its width on two lines."""
        words = _words(self.heading)
        return min(max(_width("".join(words[:at])), _width("".join(words[at:]))) for at in range(len(words)))

    def lines(self, width: float) -> list[list[str]]:
        """Those of the heading, and then of each cell."""
        texts = [[self.heading], *map(self._paragraphs, self.cells)]
        return [[line for part in parts for line in _fill(_words(part), width)] for parts in texts]


def _spare(columns: Sequence[_Column], widths: Sequence[float]) -> float:
    style = columns[0].style
    return (_ROOM - style.gap * (len(columns) - 1)) / style.scale - sum(widths)


def _fits(columns: Sequence[_Column]) -> bool:
    return _spare(columns, [column.narrowest for column in columns]) >= 0


def _widths(columns: Sequence[_Column]) -> list[float]:
    """The spare room goes to cells before headings, and first to those that need least to stay on one line."""
    widths = [column.narrowest for column in columns]
    for wanted in zip(*((of.widest_cell, of.stacked_heading, _width(of.heading)) for of in columns), strict=True):
        lacking = sorted((want - widths[at], at) for at, want in enumerate(wanted) if want > widths[at])
        while lacking and lacking[0][0] <= _spare(columns, widths):
            at = lacking.pop(0)[1]
            widths[at] = wanted[at]
        share = _spare(columns, widths) / (len(lacking) or math.inf)
        for _, at in lacking:
            widths[at] += share
    return widths


def _row(cells: Sequence[list[str]], *, is_heading: bool = False) -> Iterator[str]:
    height = max(map(len, cells))
    blanks = ([""] * (height - len(lines)) for lines in cells)
    padded = (blank + lines if is_heading else lines + blank for lines, blank in zip(cells, blanks, strict=True))
    for line in zip(*padded, strict=True):
        yield " & ".join(map(escape, line)) + r" \\"


def _tabular(columns: Sequence[_Column]) -> str:
    headings, *rows = zip(*map(_Column.lines, columns, _widths(columns), strict=False), strict=True)
    # Without space between rows, a cell's second line would look like the next row's.
    between = "\n\\addlinespace\n" if any(len(lines) > 1 for row in rows for lines in row) else "\n"
    lines = [
        f"\\noindent\\begin{{tabular}}{{@{{}}{''.join('r' if of.is_numeric else 'l' for of in columns)}@{{}}}}",
        r"\toprule",
        *_row(headings, is_heading=True),
        r"\midrule",
        between.join("\n".join(_row(row)) for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(filter(None, lines))


def _split(columns: Sequence[_Column]) -> list[list[_Column]]:
    """Parts to go one under another. Each repeats the first column, and the text after it that names a row."""
    keys, *rest = [columns[0]], *columns[1:]
    while not rest[0].is_numeric and sum(of.narrowest + of.style.gap for of in (*keys, rest[0])) < _ROOM / 2:
        keys.append(rest.pop(0))
    sizes = dict.fromkeys(math.ceil(len(rest) / n_parts) for n_parts in range(1, len(rest) + 1))
    splits = ([[*keys, *rest[first : first + size]] for first in range(0, len(rest), size)] for size in sizes)
    return next(parts for parts in splits if all(map(_fits, parts)))


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], is_numeric: Sequence[bool]) -> str:
    """The cells are plain text."""
    texts = [[*map(_plain, column)] for column in zip(headings, *rows, strict=True)]

    def columns(style: _Style) -> list[_Column]:
        return [
            _Column(head, cells, to_right, style) for (head, *cells), to_right in zip(texts, is_numeric, strict=True)
        ]

    whole = next(filter(_fits, map(columns, _STYLES)), None)
    parts = [whole] if whole else _split(columns(_WRAPPED))
    style, body = parts[0][0].style, "\\par\\medskip\n".join(map(_tabular, parts))
    return f"{{\\{style.size}\\frenchspacing\\setlength{{\\tabcolsep}}{{{style.gap / 2:g}pt}}%\n{body}}}\n"
