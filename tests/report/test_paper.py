"""Tables and figures for a paper: labels stay text, and a choice of curves changes no number."""

import csv
import io
import re
import shutil
import subprocess
from dataclasses import replace

import matplotlib
import pandas as pd
import pytest
from helpers import read_strict_json, write_run
from markdown_it import MarkdownIt
from scipy import stats

from repro.cli.main import run
from repro.curves.labels import named
from repro.curves.study import load_study
from repro.errors import UserError
from repro.files.writing import csv_text
from repro.report import build, paper_tables, tables
from repro.report import figures as drawing
from repro.report.style import FigureChoice
from repro.store.records import Facts

ODD = [
    "_a_b % c & d # e", r"$\bad$ x^2 ~ {y}", r"a|b \| <i>c</i> &amp; \\", "*a* `b` [c](d)",
    "[1em] first", "=1+1", "two\nlines", "at least µP ± é ≥ β", "a--b ?` ,,c", "Жук 模型",
]  # fmt: skip
LRS = (0.001, 0.01, 0.1)
CURVES = {"none": (2.6, 2.15, 3.0), "best": (2.5, 2.0, 2.1), "cap=5": (2.7, 2.3, 2.35)}


def write_table(path, curves=CURVES, sizes=("1M",), seeds=(0,)):
    rows = [
        {"norm": name, "size": size, "lr": lr, "seed": seed, "final_loss": loss + seed * lr / 3}
        for name, losses in curves.items()
        for size in sizes
        for seed in seeds
        for lr, loss in zip(LRS, losses, strict=True)
    ]
    path.write_text(csv_text([row | {"init_loss": 9} for row in rows]), "utf-8")
    return path


@pytest.fixture
def source(tmp_path):
    return write_table(tmp_path / "losses.csv")


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    root = tmp_path_factory.mktemp("odd")
    for name in ODD:
        for lr, loss in zip(LRS, CURVES["best"], strict=True):
            write_run(root, name, lr, loss)
    study = load_study([root])
    study.panels[0].title = ODD[2]
    return study


def test_the_csv_has_unrounded_numbers_with_their_intervals_and_bounds(tmp_path):
    study = load_study([write_table(tmp_path / "t.csv", seeds=(0, 1, 2))])
    frame = pd.read_csv(io.StringIO(csv_text(tables.curve_rows(study)))).set_index("curve")
    best = frame.loc["best"]
    each = [(0.6 + seed * (0.001 + 0.1 - 2 * 0.01) / 3) / 3 for seed in range(3)]
    interval = stats.ttest_1samp(each, 0).confidence_interval()
    assert best.sensitivity == pytest.approx(each[1], rel=1e-12)
    assert (best.sensitivity_interval_min, best.sensitivity_interval_max) == pytest.approx(interval)
    assert (best.max_usable_lr, best.max_usable_lr_at_least) == (0.1, True)
    assert not frame.loc["none"].max_usable_lr_at_least
    assert pd.isna(best.max_usable_lr_interval_max)
    assert {*frame.select_dtypes(exclude=["number", "bool"])} <= {
        "panel", "label", "norm", "max_usable_lr_at_least"
    }  # fmt: skip


def test_the_csv_keeps_labels_whole_and_runs_no_formula(odd):
    rows = csv.DictReader(io.StringIO(csv_text(tables.curve_rows(odd))))
    assert {row["curve"] for row in rows} == {*ODD, "'=1+1"} - {"=1+1"}


def test_markdown_renders_every_label_as_it_was_typed(odd):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(paper_tables.markdown(odd))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    title, *texts, _ = ("".join(part.content for part in cell) for cell in cells)
    assert title == ODD[2]
    assert sorted(texts[9::9]) == sorted(name.replace("\n", " ") for name in ODD)
    assert set(texts[15::9]) == {"≥ 0.1"}


def test_latex_leaves_no_character_of_a_label_active(odd):
    text = paper_tables.latex(odd)
    assert text.isascii()
    for expected in (
        r"\_a\_b \% c \& d \# e &",
        r"\${\textbackslash}bad\$ x{\textasciicircum}2 {\textasciitilde} \{y\} &",
        "\n{[}1em] first &",
        "\n{*}a{*} \\textasciigrave{}b",
        "\ntwo lines &",
        "\na-{}-b",
        r"& \ensuremath{\geq} 0.1 &",
    ):
        assert expected in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_latex_compiles_with_the_packages_that_it_names(odd, tmp_path):
    text = paper_tables.latex(odd)
    packages = "".join(re.findall(r"\\usepackage\S+\}", text))
    every = "\n".join(paper_tables.tex_text(chr(code)) for code in range(33, 0x2300))
    body = rf"\documentclass{{article}}{packages}\begin{{document}}{text}{every}\end{{document}}"
    (tmp_path / "paper.tex").write_text(body)
    command = ["pdflatex", "-halt-on-error", "-draftmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stdout[-2000:]


def test_a_long_latex_table_is_split_and_loses_no_row(tmp_path):
    curves = {f"v{index}x": CURVES["best"] for index in range(70)}
    text = paper_tables.latex(load_study([write_table(tmp_path / "t.csv", curves)]))
    assert sorted(re.findall(r"^v\d+x", text, re.MULTILINE)) == sorted(curves)
    assert text.count(r"\begin{table}") == 3


def test_a_mixtures_active_parameters_are_in_every_table(tmp_path):
    for name, more in (("dense", {}), ("mixture", {"active_size": 21_000})):
        folder = write_run(tmp_path, name, 0.01, 2.0, size=58_000)
        folder.write_header(replace(folder.header(), facts=Facts(58_000, **more)))
    study = load_study([tmp_path])
    assert [row["active_size"] for row in tables.curve_rows(study)] == [None, 21_000]
    for text in (paper_tables.markdown(study), paper_tables.latex(study), tables.printed(study)):
        assert re.search(r"dense\W+58,000 of 58,000.*mixture\W+21,000 of 58,000", text, re.DOTALL)


def test_labels_and_a_choice_of_curves_change_no_number(source, tmp_path, monkeypatch, capsys):
    def legends(study, choice):
        figure = next(drawing.figures(study, choice))[1]
        return {"lr_sensitivity.png": repr(legend_of(figure)).encode()}

    monkeypatch.setattr(drawing, "render_figures", legends)
    whole, part = tmp_path / "whole", tmp_path / "part"
    assert run(["report", str(source), "--out", str(whole)]) == 0
    choice = "--only", "none", "--label", "none=No QK-norm"
    assert run(["report", str(source), "--out", str(part), *choice]) == 0
    assert (part / "lr_sensitivity.png").read_text() == "['No QK-norm', 'degraded']"
    assert (part / "runs.csv").read_bytes() == (whole / "runs.csv").read_bytes()
    before, after = (pd.read_csv(folder / "summary.csv") for folder in (whole, part))
    assert list(after.pop("label")) == ["No QK-norm", "best", "cap=5"]
    assert after.equals(before.drop(columns="label"))
    none = read_strict_json(part / "summary.json")["curves"][0]
    assert none["max_usable_lr"] == pytest.approx(0.01 * 10 ** (0.2 / 0.85))
    for name in ("summary.md", "summary.tex", "index.html"):
        assert "No QK-norm" in (part / name).read_text("utf-8")
    assert "No QK-norm has a loss of 2.150" in capsys.readouterr().out


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_every_figure_takes_the_labels_and_keeps_its_numbers_and_colours(tmp_path):
    def drawn(choice):
        with matplotlib.rc_context(drawing.SETTINGS):
            return dict(drawing.figures(study, choice))

    source = write_table(tmp_path / "t.csv", sizes=("1M", "4M", "16M"))
    # Sizes are compared on the LRs that every curve has, drawn or not, so this one never counts.
    more = "".join(f"best,{size},0.2,0,2.15,9\n" for size in ("1M", "4M", "16M"))
    source.write_text(source.read_text() + more)
    study = load_study([source], labels=[r"best=_$\bad$ <b>"])
    whole, part = drawn(FigureChoice()), drawn(FigureChoice(named(study.curves, ["best"]), "T"))
    assert [*part] == ["lr_sensitivity", "all_sizes", "sensitivity_vs_size", "lr_transfer"]
    for figure in part.values():
        assert {*legend_of(figure)} - {"at least", "at most"} == {r"_$\bad$ <b>"}
        assert figure.get_suptitle() == "T"
    part["lr_sensitivity"].legends[0].get_window_extent()  # mathtext would fail here
    ours, theirs = (
        each["sensitivity_vs_size"].axes[0].containers[at][0]
        for each, at in ((part, 0), (whole, 1))
    )
    assert [*ours.get_ydata()] == [*theirs.get_ydata()] == pytest.approx([0.2] * 3)
    assert ours.get_color() == theirs.get_color()


def test_a_table_without_logs_gets_no_empty_attention_figure(source):
    study = load_study([source])
    for each in study.runs:
        each.max_attn_logit = 5.0
    assert [name for name, _ in drawing.figures(study)] == ["lr_sensitivity", "sensitivity_sides"]


@pytest.mark.parametrize(
    ("labels", "titles"),
    [
        (["cap=5=Cap = 5"], ["none", "best", "Cap = 5"]),
        (["none=best", "best=none"], ["best", "none", "cap=5"]),
    ],
)
def test_a_label_is_split_from_a_name_that_holds_an_equals_sign(source, labels, titles):
    assert [curve.title for curve in load_study([source], labels=labels).curves] == titles


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--only nope", "names no curve. The curves are: 'none', 'best', 'cap=5'."),
        ("--label nope=A", "The curves are: 'none', 'best', 'cap=5'."),
        ("--label none=", "needs printable text"),
        ("--label none=A --label none=B", "two labels"),
        ("--label none=A --label best=A", "'none' and 'best' would both be called 'A'"),
        ("--label none=best", "would both be called 'best'"),
    ],
)
def test_bad_names_and_labels_are_refused_before_anything_is_written(
    source, tmp_path, capsys, arguments, words
):
    assert run(["report", str(source), "--out", str(tmp_path / "out"), *arguments.split()]) != 0
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_label_that_fits_two_names_is_not_guessed(tmp_path):
    source = write_table(tmp_path / "t.csv", {**CURVES, "cap": CURVES["none"]})
    with pytest.raises(UserError, match="could label 'cap' or 'cap=5'"):
        load_study([source], labels=["cap=5=A"])
    curves = load_study([source], labels=["cap=5 = A"]).curves
    assert {curve.name for curve in curves if curve.title == "A"} == {"cap=5"}


def test_results_come_first_and_each_note_comes_once_at_the_end(tmp_path, monkeypatch, capsys):
    falling = dict.fromkeys("ab", (3.0, 2.5, 2.0))
    study = load_study([write_table(tmp_path / "t.csv", falling, sizes=("1M", "2M"))])
    monkeypatch.setattr(build, "write_report", lambda *_, **__: "index.html")
    build.publish(study, tmp_path)
    results, notes = capsys.readouterr().out.split("Report: index.html")
    edge, low_side = notes.strip().splitlines()
    assert "note:" not in results
    assert "edge of the grid for a (0.1), b (0.1) in size=1M; also a (0.1), b (0.1) in" in edge
    assert low_side.startswith("note: The low side dominates")
