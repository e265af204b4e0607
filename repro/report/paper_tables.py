"""The summary table as Markdown and as LaTeX, ready to paste. Every label stays plain text."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

from repro.curves.study import Panel, Study
from repro.report.tables import MARKDOWN_MARK, TEX_MARK, legend, reader_table
from repro.text import printable, table

if TYPE_CHECKING:
    from pylatexenc.latexencode import UnicodeToLatexEncoder

Rows = list[list[str]]

# `table` escapes the pipe.
MARKDOWN_SYNTAX = re.compile(r"[\\`*_{}\[\]<>#~^$&%@:]")
# Latin, Greek, punctuation and common signs. pylatexenc's commands for most other characters need
# packages that a paper may not load, so those are written as their code points.
TEX_CHARACTERS = re.compile("[ -\u0148\u014a-\u017f\u0391-\u03c9\u2012-\u2026←↑→↓\u2212√∞≈≠≤≥]")
# pylatexenc leaves these alone. After a row's end, TeX would read [ and * as its options.
TEX_ASCII = {"|": r"\textbar{}", "`": r"\textasciigrave{}", "[": "{[}", "*": "{*}"}
TEX_LIGATURE = re.compile(r"([-,'])(?=\1)")
# A float cannot break across pages.
ROWS_PER_FLOAT = 30
# Longer labels wrap.
LONG_LABEL = 45


def markdown(study: Study) -> str:
    parts = [MARKDOWN_MARK]
    for panel in study.panels:
        if title := _markdown_text(panel.title):
            parts.append(f"### {title}")
        rows = [[*map(_markdown_text, row)] for row in _rows(panel, study)]
        parts.append(table(rows, markdown=True))
    return "\n\n".join([*parts, legend(study)]) + "\n"


def latex(study: Study) -> str:
    """Returns one table, with a heading for each panel, or several if it would not fit a page."""
    header = _rows(study.panels[0], study)[0]
    rows = [(panel, row) for panel in study.panels for row in _rows(panel, study)[1:]]
    floats = [
        _float(header, rows[at : at + ROWS_PER_FLOAT], "Continued." if at else legend(study))
        for at in range(0, len(rows), ROWS_PER_FLOAT)
    ]
    preamble = r"% Needs \usepackage{booktabs,graphicx} and \usepackage[T1]{fontenc}."
    return "\n".join([TEX_MARK, preamble, "\\clearpage\n".join(floats)])


def _rows(panel: Panel, study: Study) -> Rows:
    return [
        [name, *(cell.replace("at least ", "≥ ") for cell in numbers)]
        for name, *numbers in reader_table(panel, study)
    ]


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _markdown_text(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", _one_line(text))


@cache
def _tex_encoder() -> "UnicodeToLatexEncoder":
    from pylatexenc import latexencode

    builtin = latexencode.get_builtin_uni2latex_dict()
    commands = {code: tex for code, tex in builtin.items() if TEX_CHARACTERS.match(chr(code))}
    commands |= {ord(character): tex for character, tex in TEX_ASCII.items()}
    return latexencode.UnicodeToLatexEncoder(
        conversion_rules=[
            latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, commands)
        ],
        unknown_char_policy="unihex",
        unknown_char_warning=False,
    )


def tex_text(text: str) -> str:
    pieces = TEX_LIGATURE.sub("\\1\n", _one_line(text)).split("\n")
    return "{}".join(map(_tex_encoder().unicode_to_latex, pieces))


def _float(header: list[str], rows: Sequence[tuple[Panel, list[str]]], caption: str) -> str:
    is_long = any(len(row[0]) > LONG_LABEL for _, row in rows)
    columns = ("p{18em}" if is_long else "l") + "r" * (len(header) - 1)
    # A heading of several words takes two lines, which keeps the table narrow.
    headings = [
        r"\shortstack[r]{" + r"\strut\\".join(words.rsplit(" ", 1)) + r"\strut}"
        for words in header[1:]
    ]
    lines = [
        r"\begin{table}",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{tex_text(caption)}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        " & ".join([header[0], *headings]) + r" \\",
        *_body(rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _body(rows: Sequence[tuple[Panel, list[str]]]) -> Iterator[str]:
    previous = None
    for panel, row in rows:
        if panel is not previous:
            yield r"\midrule"
            if panel.title:
                yield rf"\multicolumn{{{len(row)}}}{{l}}{{\emph{{{tex_text(panel.title)}}}}} \\"
        previous = panel
        yield " & ".join(map(tex_text, row)) + r" \\"
