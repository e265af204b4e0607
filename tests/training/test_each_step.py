"""Every head's signals at every step: their values, their file, and the onset that they give."""

import dataclasses
import math

import numpy as np
import pytest
import reference
import torch
from helpers import TINY, results, tiny_config
from hypothesis import given
from hypothesis import strategies as st
from stacks import run, weights_of, with_lr
from test_causes import COLLAPSE, STABLE, probed, with_header

import repro
from repro.analysis.alerts import Alarm
from repro.analysis.diagnosis import diagnose
from repro.cli import main as cli
from repro.config.identity import settings
from repro.data.batches import training_batch
from repro.errors import Interrupted, UserError
from repro.store.head_maps import SIGNALS, head_maps
from repro.store.outcome import Verdict
from repro.store.run_folder import HEAD_MAPS, METRICS, RunFolder, find_runs
from repro.sweep.assembly import make_stack
from repro.sweep.local import OneStackRunner
from repro.sweep.run_log import FolderLog

KERNELS = ("written_out", "fused")


@pytest.mark.slow
@pytest.mark.parametrize("attention", KERNELS)
@pytest.mark.parametrize(
    "overrides",
    ["norm=none", "norm=softcap train.accumulation=2", "norm=layernorm model.kv_heads=1"],
)
def test_the_signals_match_float64_on_the_same_batch(corpus, tmp_path, attention, overrides):
    shape = (
        "train.steps=3",
        "train.batch_size=2",
        "train.eval_tokens=1",
        "optim.warmup=0",
        "optim.lr=0.3",
    )
    config = tiny_config(
        *shape, "probe.each_step=true", f"run.attention={attention}", *overrides.split()
    )
    configs = [with_lr(config, 1e-3), dataclasses.replace(config, seed=1)]
    cell = OneStackRunner().run([dataclasses.replace(c, out_dir=str(tmp_path)) for c in configs])[1]
    rows, maps, stack = (
        cell.folder.read(METRICS),
        cell.folder.head_maps(),
        make_stack(configs, corpus),
    )
    assert cell.folder.result().provenance["attention"] == attention
    for row, stored in zip(rows, maps, strict=True):
        batch = torch.from_numpy(training_batch(corpus.train, 1, row["step"], 2, 16))
        expected = reference.head_signals(weights_of(stack, 1), batch[:, :-1], config)
        signals = stack.train_step()
        heads = torch.stack([signals[f"head_{name}"][1] for name in SIGNALS], -1)
        torch.testing.assert_close(heads.double(), expected, rtol=2e-4, atol=2e-5)
        assert np.allclose(np.stack([stored[name] for name in SIGNALS], -1), heads, 1e-3, 1e-4)
        for name, values in (("max_logit", expected[..., 0]), ("min_entropy", -expected[..., 1])):
            assert abs(row[name]) == pytest.approx(values.max().abs().item(), rel=2e-4)
            assert values[row[f"{name}_layer"], row[f"{name}_head"]] == values.max()
    assert row["max_logit"] > rows[0]["max_logit"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "norm=qk_clip norm.tau=2",
        "norm=softcap train.precision=bf16 train.accumulation=2",
        "run.attention=fused train.steps=3 train.batch_size=1 train.eval_tokens=1",
        "run.compile=true model.depth=1 train.precision=bf16",
    ],
)
def test_training_is_bit_identical_without_them(corpus, overrides):
    on, off = (
        run([tiny_config("optim.lr=0.3", f"probe.each_step={e}", *overrides.split())] * 2, corpus)[
            1
        ]
        for e in ("true", "false")
    )
    assert "head_entropy" in on.rows[0].keys() - off.rows[0].keys()
    assert all(plain.items() < row.items() for row, plain in zip(on.rows, off.rows, strict=True))
    assert (on.probes, on.final_loss) == (off.probes, off.final_loss)
    assert all((on.arrays[name] == off.arrays[name]).all() for name in on.arrays)


def test_they_are_on_where_they_are_cheap_and_the_default_makes_no_new_run():
    is_on = {
        "run.device=cuda": True,
        "probe.each_step=true probe.enabled=false": True,
        "": False,
        "run.device=cuda probe.each_step=false": False,
        "run.device=cuda probe.enabled=false": False,
        "run.device=cuda arch=custom arch.factory=a.b": False,
    }
    assert {text: tiny_config(*text.split()).probes_each_step for text in is_on} == is_on
    assert "probe.each_step" not in settings(tiny_config("run.device=cuda"), "a")
    with pytest.raises(UserError, match=r"probe\.every=1"):
        tiny_config("arch=custom", "arch.factory=a.b", "probe.each_step=true")


def test_a_block_of_the_users_gives_them_too(corpus):
    usual, parallel = (
        run([tiny_config("probe.each_step=true", *more)], corpus)[0].rows[0]["head_entropy"]
        for more in ([], ["arch.block=test_designs.Parallel"])
    )
    assert usual[0] == parallel[0]
    assert usual[1] != parallel[1]


def maps_of(first_step, heads_SLH3):
    signals = {name: heads_SLH3[..., at] for at, name in enumerate(SIGNALS)}
    return head_maps(range(first_step, first_step + len(heads_SLH3)), signals)


def rising_at(step, saturated=0.9, until=math.inf):
    """Head 0 of `probed`'s logs passes the threshold at that step."""
    steps = np.arange(1, 201)[:, None]
    heads = np.where((step <= steps) & (steps < until), [300, 0.1, saturated], [9, 2, 0])
    return maps_of(1, np.stack([heads, np.full_like(heads, 0.2)], 1)[:, None])


@pytest.mark.parametrize(
    ("heads", "cap", "onset", "head"),
    [
        (rising_at(87), None, 87, 0),
        (rising_at(33, until=35), None, 33, 0),
        (rising_at(101), None, 101, 0),
        (rising_at(87, saturated=0.1), 50.0, 87, 0),
        (rising_at(87, saturated=0.1), None, 100, 1),
        (rising_at(102), None, 100, 1),
        (rising_at(87)[:50], None, 100, 1),
        (None, None, 100, 1),
    ],
)
def test_a_collapse_is_dated_by_the_first_batch_that_shows_it(heads, cap, onset, head):
    logs = with_header(probed(lambda step: COLLAPSE if step >= 100 else {}), attention_cap=cap)
    cause, (sign,) = diagnose(dataclasses.replace(logs, heads=heads), Verdict("diverged", 130, ""))
    assert (cause, sign.step, sign.head, sign.lead) == (sign.cause, onset, head, 130 - onset)
    assert sign.calm_step < onset
    alarm = Alarm(logs.header, lambda: heads)
    (alert,) = filter(None, map(alarm.on_probe, logs.probes))
    assert (alert.step, alert.evidence.step) == (100, onset)


def test_a_batch_alone_names_no_cause():
    logs = dataclasses.replace(probed(lambda _: {}), heads=rising_at(87))
    assert diagnose(logs, STABLE) == ("", [])


COLLAPSING = "train", *TINY, "train.steps=40", "optim.lr=0.2", "probe.each_step=true"


@pytest.mark.slow
def test_a_real_onset_is_the_same_however_rarely_probes_run(tmp_path, caplog):
    for every in (1, 20, 40):
        assert cli.run([*COLLAPSING, f"probe.every={every}", f"out_dir={tmp_path}"]) == 0
    (onset,) = {result["evidence"][0]["step"] for result in results(tmp_path).values()}
    folder = find_runs(tmp_path)[0]
    maps, rows = repro.load_head_maps(folder.path), folder.read(METRICS)
    threshold = 4 * math.sqrt(8) * math.log(16)
    collapsed = ((maps["max_logit"] > threshold) & (maps["saturated"] > 0.5)).any((1, 2))
    assert 1 < maps["step"][collapsed][0] == onset < 20
    assert maps["max_logit"].max((1, 2)) == pytest.approx([row["max_logit"] for row in rows])
    steps = repro.load_runs(tmp_path).steps
    assert steps.min_entropy[:40].tolist() == pytest.approx(maps["entropy"].min((1, 2)), abs=1e-3)
    with pytest.raises(UserError, match=r"probe\.each_step=true"):
        repro.load_head_maps(tmp_path)


@pytest.mark.slow
def test_a_resumed_run_has_the_maps_of_an_unbroken_one(tmp_path, monkeypatch):
    command = [*COLLAPSING, "run.snapshot_steps=[15]", "run.workers=1"]
    cli.run([*command, f"out_dir={tmp_path}/whole"])
    log_probe = FolderLog.log_probe

    def dies_at_20(self, record):
        if record["step"] == 20:
            with (self.folder.path / HEAD_MAPS).open("ab") as stream:
                stream.write(b"torn")
            raise Interrupted(15)
        log_probe(self, record)

    with monkeypatch.context() as patch:
        patch.setattr(FolderLog, "log_probe", dies_at_20)
        assert cli.run([*command, f"out_dir={tmp_path}/broken"]) == 128 + 15
    cli.run([*command, f"out_dir={tmp_path}/broken"])
    (whole,), (resumed,) = (find_runs(tmp_path / name) for name in ("whole", "broken"))
    assert resumed.result().provenance["resumed_at"] == 15
    for name in (HEAD_MAPS, METRICS):
        assert (resumed.path / name).read_bytes() == (whole.path / name).read_bytes()


@given(st.integers(0, 16 + 10 * 52), st.integers(0, 120), st.integers(0, 12))
def test_a_cut_file_keeps_its_whole_steps_and_can_be_continued(
    tmp_path_factory, length, zeros, resumed_at
):
    folder = RunFolder(tmp_path_factory.mktemp("maps"))
    maps = maps_of(1, np.random.default_rng(0).random((14, 2, 3, 3)))
    folder.append_head_maps(maps[:10])
    path, whole = folder.path / HEAD_MAPS, max(0, length - 16) // 52
    assert path.stat().st_size == 16 + 10 * (4 + 8 * 2 * 3)
    tail = bytes(zeros) if length == 16 + 52 * whole else b""
    path.write_bytes(path.read_bytes()[:length] + tail)
    assert np.array_equal(folder.head_maps(), maps[:whole]) if whole else folder.head_maps() is None
    folder.rewind({}, resumed_at)
    folder.append_head_maps(maps[resumed_at:])
    assert np.array_equal(folder.head_maps(), [*maps[: min(whole, resumed_at)], *maps[resumed_at:]])


def test_maps_of_a_newer_format_are_refused_and_other_files_ignored(tmp_path):
    (tmp_path / HEAD_MAPS).write_bytes(b"HEAD\x02" + bytes(100))
    with pytest.raises(UserError, match="newer repro"):
        RunFolder(tmp_path).head_maps()
    for content in (b"\xff" * 100, b"HEAD\x01\0\0\0" + b"\xff" * 100):
        (tmp_path / HEAD_MAPS).write_bytes(content)
        assert RunFolder(tmp_path).head_maps() is None
