import csv
import itertools
import math

import pytest
from helpers import read_strict_json, write_run
from hypothesis import given
from hypothesis import strategies as st

from repro.cli.main import run
from repro.curves.advice import advice
from repro.curves.study import load_study
from repro.errors import UserError
from repro.files.writing import csv_text, escape_cell, unescape_cell
from repro.importers import results_table
from repro.importers.results_table import TableOptions, read_results
from repro.report.tables import run_rows, summary
from repro.store.run_folder import PROBES
from studies.publishing import write_csv

CLEAN = (
    "norm,lr,final_loss,init_loss\nnone,0.001,2.5,6.0\nnone,0.01,2.0,6.0\nnone,0.1,NaN,6.0\nqk "
    "é,0.001,2.25,6.0\nqk é,0.01,2.0,6.0\nqk é,0.1,2.5,6.0\n"
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN.encode(),
    "european": EUROPEAN.encode("utf-8-sig"),
    "sep-line": f"sep=;\n{EUROPEAN}".encode(),
    "title": f"Results, final version,,\n,,,\n{CLEAN},,,\n".replace("\n", "\r\n").encode(),
    "unicode-text": CLEAN.replace(",", "\t").encode("utf-16"),
    "header-case": CLEAN.replace("norm,lr,final_loss", "NORM,LR,Final Loss").encode(),
    "total-row": f"{CLEAN}Total,0.222,11.25,36\n".encode(),
    "spaces": CLEAN.replace(",", ", ").encode(),
    "scientific": EUROPEAN.replace("0,001", "1,00E-03").encode(),
    "fp32": CLEAN.replace("none,0.001", "none,0.0010000000474974513").encode(),
    "label-case": CLEAN.replace("none,0.1", "None ,0.1").replace("NaN", "inf").encode(),
    "label-typing": CLEAN.replace("none,0.1", "\uff4eone.,0.1").encode(),
    "empty-columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()).encode(),
}


@pytest.fixture
def study(tmp_path):
    def study(content, **options):
        path = tmp_path / "losses.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_study([path], options=TableOptions(**options))

    return study


@pytest.mark.parametrize("form", FORMS)
def test_spreadsheet_forms_give_the_right_curves(study, form):
    found = [(c.name, c.lrs, c.sensitivity.mean) for c in study(FORMS[form]).curves]
    assert found == [("none", [0.001, 0.01, 0.1], 1.5), ("qk é", [0.001, 0.01, 0.1], 0.25)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("final_loss", "val"), "no column 'final_loss'.*--final-loss-column"),
        (CLEAN.replace("2.25", "2.2.5"), "line 5: final_loss is '2.2.5'"),
        (CLEAN.replace("2.25", '"2,250"'), "line 5.*one decimal mark"),
        (CLEAN.replace("2.25", "2,25"), "line 5: 5 cells"),
        (CLEAN.replace("0.001", "-1"), "line 2: lr must be a number above 0"),
        (CLEAN + "none,0.01,2.1,6.0\n", "line 8.*appears twice"),
        (CLEAN + "a remark,,2.2,\n", "line 8: lr"),
        (CLEAN.encode("cp1252"), "--encoding cp1252"),
        (CLEAN.splitlines()[0], "no rows"),
        ("", "empty"),
    ],
)
def test_doubtful_files_get_a_message(study, content, cause):
    with pytest.raises(UserError, match=cause):
        study(content)


def test_a_blank_where_a_run_may_have_diverged_is_refused_until_it_is_settled(tmp_path):
    def read(losses, **options):
        rows = [f"{10.0**at},{loss}" for at, loss in enumerate(losses)]
        (tmp_path / "t.csv").write_text("\n".join(["lr,final_loss", *rows]))
        (curve,) = load_study([tmp_path / "t.csv"], options=TableOptions(**options)).curves
        return [run.verdict and run.verdict.name for run in curve.runs]

    with pytest.raises(UserError, match=r"blank on line 4,.*--blank diverged"):
        read([3, 2, ""])
    assert read([3, 2, ""], blank="diverged") == read([3, 2, "NaN"])
    assert read([3, 2, ""], blank="missing") == ["stable", "stable", None]
    assert read(["", 3, 2]) == [None, "stable", "stable"]


def test_without_an_initial_loss_a_nan_has_no_size(study):
    bare = CLEAN.replace(",init_loss", "").replace(",6.0", "")
    assert "not capped" in study(bare).notes[0]
    assert study(bare).curves[0].sensitivity is None
    assert study(bare, init_loss=6.0).curves[0].sensitivity.mean == 1.5


def test_a_point_in_a_size_is_read_by_the_tables_decimal_mark(study):
    german = "norm;size;lr;final_loss\na;25.000;0,01;3,5\na;1.500.000;0,01;3,1\n"
    assert [curve.size for curve in study(german).curves] == [25_000, 1_500_000]
    with pytest.raises(UserError, match="could be 25 or 25 thousand"):
        study(german.replace(",", "."))


def test_different_grids_are_compared_on_what_they_share(study):
    result = study(CLEAN + "qk é,0.3,5.0,6.0\n")
    assert any("grids differ" in note for note in result.notes)
    same_grid = study(CLEAN).panels[0].differences[0]
    assert result.panels[0].differences[0].sensitivity == same_grid.sensitivity


def test_a_wandb_export_through_the_command(tmp_path):
    rows = ['"Name","State","variant","peak_lr","val/loss","s","width"']
    rows += [
        f'"r","finished","a","{lr}","{loss}","0","{w}"'
        for w in (1, 2)
        for lr, loss in ((1, 2), (2, 2 + w))
    ]
    (tmp_path / "export.csv").write_text("\n".join([*rows, '"r","crashed","a","1","5","1","1"']))
    flags = (
        "--norm-column variant --lr-column peak_lr --final-loss-column val/loss --seed-column s "
        "--by width"
    )
    assert (
        run(["report", str(tmp_path / "export.csv"), "--out", str(tmp_path), *flags.split()]) == 0
    )
    curves = read_strict_json(tmp_path / "summary.json")["curves"]
    found = [(c["name"], c["sensitivity"], c["complete"]) for c in curves]
    assert found == [("a, width=1", 0.5, False), ("a, width=2", 1.0, True)]


def test_our_own_runs_csv_reads_back_to_the_same_curves(tmp_path):
    for size in (10, 20):
        for eps in (1, 2):
            for lr, loss in ((1, 2.0), (2, 2.0 + eps / size), (3, math.nan)):
                write_run(tmp_path, "=cmd()", lr, loss, size=size, **{"optim.eps": eps})
    original = load_study([tmp_path])
    write_csv(tmp_path / "runs.csv", run_rows(original))
    with (tmp_path / "runs.csv").open() as stream:
        assert {row["norm"] for row in csv.DictReader(stream)} == {"'=cmd()"}
    before, after = (
        [
            [c[key] for key in ("name", "panel", "sensitivity", "max_usable_lr")]
            for c in summary(s)["curves"]
        ]
        for s in (original, load_study([tmp_path / "runs.csv"]))
    )
    assert before == after


@given(st.text("'=+-@a \t"))
def test_escaping_is_reversible_and_leaves_no_formula(text):
    assert unescape_cell(escape_cell(text)) == text
    assert not escape_cell(text).startswith(("=", "+", "-", "@", "\t"))


@given(
    st.lists(st.floats(1e-9, 1e9), min_size=1, max_size=6),
    st.sampled_from(";\t|,"),
    st.sampled_from(".,"),
)
def test_any_number_survives_any_dialect(tmp_path_factory, losses, delimiter, mark):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", newline="") as stream:
        rows = [("a", i + 1, repr(loss).replace(".", mark)) for i, loss in enumerate(losses)]
        csv.writer(stream, delimiter=delimiter).writerows([("norm", "lr", "final_loss"), *rows])
    assert [run.final_loss for run in read_results(path, TableOptions())[0]] == losses


def test_an_empty_loss_is_a_divergence_where_the_status_says_so(study):
    table = "norm,lr,final_loss,init_loss,status\na,0.01,2,6,ok\na,0.1,,6,Diverged\n"
    assert study(table).curves[0].sensitivity.mean == 2


SIZED = "norm,size,lr,final_loss\n" + "".join(
    f"a,{size},{lr},{base + rise}\n"
    for size, base in (("small", 5), ("big", 3))
    for lr, rise in ((0.01, 0), (0.1, 0.125))
)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("size", {}),
        ("Size", {"by": ["size"]}),
        ("model", {"panel_by": ["model"]}),
        ("model", {"columns": {"size": "model"}}),
    ],
)
def test_each_size_has_its_own_panel_and_ceiling(study, column, options):
    curves = summary(study(SIZED.replace("size", column), init_loss=9, **options))["curves"]
    found = [(c["panel"].split("=")[1], c["max_usable_lr_at_least"]) for c in curves]
    assert found == [("small", True), ("big", True)]


@pytest.mark.parametrize(
    ("text", "count"),
    [("125M", 125e6), ("1.3 b", 1.3e9), ('"2,4M"', 2.4e6), ('"124,000,000"', 124e6),
     ("1.24E+08", 124e6), ("1.3", None), ('"1,300M"', None)],
)  # fmt: skip
def test_a_size_that_is_a_count_is_read_as_one(study, text, count):
    result = study(SIZED.replace("big", text).replace("small", "9k"))
    assert {curve.size for curve in result.curves} == {9000, count}
    assert bool(result.size_lines) == bool(count)


def test_nothing_is_usable_and_nothing_wins_where_all_diverged(study):
    result = study("norm,lr,final_loss,init_loss\na,1,nan,7\na,2,8,7\nb,1,inf,7\nb,2,nan,7\n")
    for curve in summary(result)["curves"]:
        assert [curve[key] for key in ("max_usable_lr", "best_lr", "best_loss")] == [None] * 3
    assert advice(result)[0].startswith("Nothing is usable")
    assert result.panels[0].differences == []


def test_a_run_marked_diverged_is_neither_best_nor_usable_whatever_its_loss(study):
    result = study("norm,lr,final_loss,status\na,1,2.1,ok\na,2,2.0,ok\na,4,1.9,DIVERGED\n")
    (curve,) = summary(result)["curves"]
    assert [run.verdict.name for run in result.runs] == ["stable", "stable", "diverged"]
    assert [curve[k] for k in ("best_lr", "max_usable_lr", "max_usable_lr_at_least")] == [2, 2, 0]


def test_other_tools_status_words_are_known_and_an_unknown_one_is_named(study):
    table = "lr,final_loss,state\n1,2,COMPLETE\n2,3,Succeeded\n"
    (curve,) = study(table).curves
    assert (curve.name, curve.sensitivity.mean) == ("losses", 0.5)
    table += "3,4,PRUNED\n4,5,archived\n"
    assert any("status 'archived' is unknown" in note for note in study(table).notes)
    assert study(table).curves[0].sensitivity is None
    assert study(table, columns={"status": ""}).curves[0].sensitivity.mean == 1.5


def test_too_many_rows_are_refused_with_the_limit(study, monkeypatch):
    monkeypatch.setattr(results_table, "MAX_ROWS", 5)
    with pytest.raises(UserError, match="5 rows"):
        study(CLEAN)


def read_back(original, path):
    write_csv(path, run_rows(original))
    again = load_study([path])
    assert csv_text(run_rows(again)) == path.read_text()
    for key in ("curves", "differences"):
        assert summary(again)[key] == summary(original)[key]
    return again


def test_our_own_runs_csv_reads_back_cell_for_cell(tmp_path):
    shape = {"model.depth": 2, "model.heads": 2, "corpus": "abcdefgh"}
    for size, clip, (norm, own), (lr, loss) in itertools.product(
        (1000, 2000),
        (None, 1e-8),
        [("none", {}), ("-a  b", {"norm.gain": True}), ("-a  b", {"norm.gain": False})],
        [(0.1, 2.0), (0.2, 3.0), (0.3, math.nan)],
    ):
        folder = write_run(tmp_path, norm, lr, loss, size=size, **shape, **own, clip=clip)
        folder.append(PROBES, [{"step": 20, "max_logit": [[lr / 7]], "entropy": [[0.5]]}])
    again = read_back(load_study([tmp_path]), tmp_path / "runs.csv")
    assert again.runs[2].verdict.step == 20
    assert [len(line) for line in again.size_lines] == [2] * 6


def test_the_report_of_a_table_reads_back_too(study, tmp_path):
    read_back(
        study(SIZED.replace("small,0.1,5.125", "small,0.1,"), blank="missing"),
        tmp_path / "runs.csv",
    )


def test_a_first_release_runs_csv_keeps_its_names_and_ignores_added_remarks(study):
    result = study(
        "norm,lr,seed,status,verdict,cause,final_loss,init_loss,max_attn_logit,min_attn_entropy,"
        "verdict_step,size,panel,curve,run,remark\n"
        'a,0.1,0,finished,stable,,2.0,6.0,3.5,1.5,,,,"a, size=s",one,good\n'
        'a,0.2,0,finished,degraded,unknown,3.0,6.0,90.0,0.1,40,,,"a, size=s",two,bad\n'
        'a,0.1,0,finished,stable,,2.0,6.0,3.5,1.5,,,,"a, size=t",three,\n'
    )
    assert [curve.name for curve in result.curves] == ["a, size=s", "a, size=t"]
    run = result.runs[1]
    assert (run.name, run.verdict.step, run.cause, run.max_attn_logit) == ("two", 40, "unknown", 90)


def write_with(tmp_path, columns, cells):
    """Two rows at each of three LRs. `cells` gives a row's other cells, from its copy and line."""
    pairs = enumerate(itertools.product((0, 1), (0.001, 0.01, 0.1)))
    rows = [f"{lr},{2 + line / 10},{cells(copy, line)}" for line, (copy, lr) in pairs]
    (tmp_path / "a.csv").write_text("\n".join([f"lr,final_loss,{columns}", *rows]))
    return tmp_path / "a.csv"


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize(
    ("columns", "cells", "named"),
    [
        ("bs,width,name", lambda copy, line: f"{32 << copy},64,run {line}", "bs"),
        ("seed,batch_per_gpu", lambda copy, line: f"{copy},{8 << copy}", "batch_per_gpu"),
        ("seed,warmup_time", lambda copy, line: f"{copy},{copy}", "warmup_time"),
        ("z_loss", lambda copy, line: copy / 1000, "z_loss"),
        ("model_id", lambda copy, line: "ab"[copy], "model_id"),
        ("wd", lambda copy, line: line / 7, "wd"),
        ("batch", lambda copy, line: ("small", "large")[copy], "batch"),
        ("seed,wd", lambda copy, line: f"{copy},{copy / 10}", "wd"),
        ("seed,wd", lambda copy, line: f"{line},{copy / 10}", "wd"),
    ],
)
def test_an_unnamed_setting_is_never_pooled_as_seeds(tmp_path, columns, cells, named, repeats):
    path = write_with(tmp_path, columns, cells)
    with pytest.raises(UserError, match=f"differ in '{named}', so") as error:
        read_results(path, TableOptions(repeats=repeats))
    assert "--repeats" not in str(error.value)
    assert len(load_study([path], options=TableOptions(by=[named])).curves) > 1
    ignoring = TableOptions(repeats=True, ignored=[named])
    assert len(load_study([path], options=ignoring).curves) == 1


def test_names_places_and_measurements_may_differ_between_repeats(tmp_path):
    def cells(copy, line):
        return f"run {line},node{copy},{100 + line},{3 + line / 7},{('0.1', '0.10')[copy]}"

    path = write_with(tmp_path, "Name,host,job_id,val/loss,wd", cells)
    (curve,) = load_study([path], options=TableOptions(repeats=True)).curves
    assert len(curve.whole_seeds) == 2


def test_each_budget_gets_a_panel_however_it_is_spelled(tmp_path):
    spellings = ("2B", "2e9", '"2,000,000,000"', "8b", "8B", "8e9")
    study = load_study([write_with(tmp_path, "Tokens,batch", lambda _, n: f"{spellings[n]},32")])
    assert [(p.title, len(p.curves[0].lrs)) for p in study.panels] == [
        ("tokens=2B", 3),
        ("tokens=8b", 3),
    ]


@pytest.mark.parametrize(
    ("last", "reason"), [("0.1,nan,0.3B", "where the run stopped"), ("0.1,3,long", "no count")]
)
def test_a_tokens_column_that_is_no_budget_is_refused(tmp_path, last, reason):
    path = tmp_path / "a.csv"
    path.write_text(f"lr,final_loss,tokens\n0.001,3,2B\n0.01,2,2B\n0.03,2,8B\n{last}")
    with pytest.raises(UserError, match=f"line 5.*{reason}.*--tokens-column ''"):
        read_results(path, TableOptions())
    assert len(load_study([path], options=TableOptions({"tokens": ""})).curves) == 1
