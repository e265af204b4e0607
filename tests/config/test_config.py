"""Checks of settings and of variants' arguments, and how a grid becomes configs."""

import pytest
from hydra.core.hydra_config import HydraConfig

from repro.cli.main import run
from repro.config.arguments import parse_arguments
from repro.config.compose import compose, expand, make_loader, to_config
from repro.config.grid import grid_jobs
from repro.config.parse import parse_config
from repro.errors import UserError
from repro.model.variants import HeadNorm, Variant


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"optim": {"lr": True}}, "optim.lr must be a finite number, but is True"),
        ({"optim": {"lr": "0.1"}}, "optim.lr must be a finite number"),
        ({"optim": {"clip": 0}}, "optim.clip must be above 0, but is 0"),
        ({"plant": {"logit_push": float("inf")}}, "plant.logit_push must be a finite number"),
        ({"model": {"gate": "no"}}, "model.gate must be true or false"),
        ({"seed": 2**32}, "seed must be below 4294967296"),
        ({"out_dir": ""}, "out_dir must be text"),
        ({"out_dir": True}, "out_dir must be text"),
        ({"optim": 3}, "optim must be a section"),
        ({"lr": 3}, r"no setting lr. Did you mean optim.lr\?"),
        ({"train": {"width": 3}}, r"Did you mean model.width\? train has: train.steps"),
    ],
)
def test_a_bad_value_is_named(values, message):
    with pytest.raises(UserError, match=message):
        parse_config(values)


def test_numbers_take_their_settings_type():
    config = parse_config({"train": {"steps": 1e4}, "optim": {"lr": 1}, "out_dir": 2024})
    assert repr((config.train.steps, config.optim.lr, config.out_dir)) == "(10000, 1.0, '2024')"


class Annotated(Variant):
    def __init__(
        self,
        shape,
        gain: "bool",
        groups: int = 1,
        mode: str = "a",
        cap: float = None,  # noqa: RUF013
    ): ...


class WithDefaults(Variant):
    def __init__(self, shape, gain=True, scale=1, mode="on"): ...


class Bare(Variant):
    def __init__(self, shape, gain, mode=None): ...


class Forwards(HeadNorm):
    def __init__(self, shape, **others): ...


@pytest.mark.parametrize("variant", [HeadNorm, Annotated, WithDefaults, Bare, Forwards])
def test_text_is_never_taken_for_a_variants_switch(variant):
    for word in ("no", "off", "flase", "False", "OFF"):
        with pytest.raises(UserError, match=r"norm\.gain.*true or false"):
            parse_arguments(variant, {"gain": word}, "norm", ["shape"])
    assert parse_arguments(variant, {"gain": False}, "norm", ["shape"]) == {"gain": False}


def test_a_variants_other_arguments_follow_its_signature():
    for variant, good in [
        (Annotated, {"groups": 4, "mode": "off", "cap": None}),
        (WithDefaults, {"scale": 0.5, "mode": "off"}),
        (Bare, {"gain": [1, 2], "mode": "none"}),
        (Forwards, {"cap": 30.0, "own": "text"}),
    ]:
        assert repr(parse_arguments(variant, good, "norm", ["shape"])) == repr(good)
    for variant, bad, message in [
        (Annotated, {"groups": 2.5}, "norm.groups must be a whole number"),
        (WithDefaults, {"scale": "big"}, "norm.scale must be a finite number"),
        (Forwards, {"cap": True}, "norm.cap must be a finite number"),
        (Bare, {"gian": True}, r"Did you mean norm.gain\?"),
    ]:
        with pytest.raises(UserError, match=message):
            parse_arguments(variant, bad, "norm", ["shape"])


@pytest.mark.parametrize(
    "sweep",
    [
        "norm=softcap,layernorm_softcap ++norm.cap=5 optim.min_lr=${optim.lr} optim.lr=1,2",
        "out_dir=${hydra:job.override_dirname} optim.clip=null,2 seed=${hydra:job.num}",
        "optim.lr=1,2 ++optim={lr:3} ++seed=4",
    ],
)
def test_jobs_that_share_a_composed_config_equal_those_that_hydra_composes(sweep):
    loader, expected = make_loader(), []
    master = compose(loader, sweep.split(), multirun=True)
    for number, job in enumerate(grid_jobs(loader, master)):
        composed = loader.load_sweep_config(master, job)
        composed.hydra.job.num = number
        HydraConfig.instance().set_config(composed)
        expected.append(to_config(composed))
    assert expand(loader, sweep.split()) == expected


def test_a_large_grid_is_composed_once_for_each_choice_of_files(monkeypatch):
    loader, calls = make_loader(), []
    load = loader.load_sweep_config
    monkeypatch.setattr(loader, "load_sweep_config", lambda *a: calls.append(a) or load(*a))
    configs = expand(loader, ["experiment=smoke", "seed=range(10)"])
    assert (len(set(map(repr, configs))), len(calls)) == (40, 2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            "plan seed=range(1000) optim.lr=range(1,101) train.steps=range(1,101)",
            "10,000,000 cells",
        ),
        ("train -m seed=shuffle(range(0,1e12))", "from 1 to 100,000"),
        ("train -m seed=range(0)", "has 0 cells"),
        ("plan seed=range(0,1,0)", "never ends"),
    ],
)
def test_a_grid_beyond_the_limits_is_refused(command, message, capsys):
    assert run(command.split()) == 2
    assert message in capsys.readouterr().err


def test_a_broken_yaml_file_or_choice_gets_one_message(tmp_path, capsys):
    (tmp_path / "norm").mkdir()
    (tmp_path / "norm/mine.yaml").write_text("cap: [1\n")
    for choice, message in [("norm=mine", "mine.yaml"), ("norm=null", "Config group")]:
        assert run(["plan", "--config-dir", str(tmp_path), choice]) == 2
        assert message in capsys.readouterr().err
