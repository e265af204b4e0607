"""Which settings make a new run, a new stack, a new curve or a new panel."""

import dataclasses
from typing import Annotated

import pytest
from helpers import tiny_config

from repro.config import identity
from repro.config.identity import curve_settings, folder_name, panel_keys, program_key, settings
from repro.config.schema import Config, OptimConfig, Role
from repro.sweep.cells import make_cells
from repro.sweep.machine import this_machine
from repro.sweep.registration import register


@dataclasses.dataclass(frozen=True)
class LaterOptim(OptimConfig):
    nesterov: bool = False
    floor: Annotated[float, Role.PER_RUN] = 0.0


@dataclasses.dataclass(frozen=True)
class LaterSection:
    design: Annotated[str, Role.PANEL] = "plain"
    histograms: Annotated[bool, Role.OBSERVES] = False


@dataclasses.dataclass(frozen=True)
class LaterConfig(Config):
    optim: LaterOptim = LaterOptim()
    extra: LaterSection = LaterSection()


def test_later_settings_keep_old_runs_and_follow_their_roles(monkeypatch, request):
    def forget():
        identity.keys_with.cache_clear()
        identity._implied.cache_clear()

    old = settings(Config(), "a")
    monkeypatch.setattr(identity, "Config", LaterConfig)
    forget()
    request.addfinalizer(forget)
    configs = {
        "default": LaterConfig(),
        "plain": LaterConfig(optim=LaterOptim(nesterov=True)),
        "per run": LaterConfig(optim=LaterOptim(floor=0.5)),
        "observes": LaterConfig(extra=LaterSection(histograms=True)),
    }
    stored = {name: settings(config, "a") for name, config in configs.items()}
    assert stored["default"] == old
    assert len(set(map(folder_name, stored.values()))) == 4
    same_stack = [
        n for n, c in configs.items() if program_key(c, "a") == program_key(Config(), "a")
    ]
    assert same_stack == ["default", "per run"]
    same_curve = [n for n, s in stored.items() if curve_settings(s) == curve_settings(old)]
    assert same_curve == ["default", "observes"]
    assert curve_settings(old)["optim.nesterov"] is False
    assert "extra.design" in panel_keys()
    assert curve_settings({"norm.name": "mine", "optim.lr": 1, "seed": 0}) == {"norm.name": "mine"}


@pytest.mark.parametrize(
    "override", ["probe.every=3", "probe.enabled=false", "optim.lr=1", "seed=4"]
)
def test_a_curve_ignores_lr_seed_and_what_only_observes(override):
    changed, plain = (settings(config, "a") for config in (tiny_config(override), tiny_config()))
    assert changed != plain
    assert curve_settings(changed) == curve_settings(plain)


def test_runs_that_start_anew_for_an_unseen_reason_say_why(tmp_path, caplog):
    text = tmp_path / "text.txt"
    text.write_text("one two three four " * 200)
    base = tiny_config("train.precision=auto", "data=files", "data.path=x")
    data = dataclasses.replace(base.data, path=str(text))
    config = dataclasses.replace(base, data=data, out_dir=str(tmp_path / "out"))
    here = dataclasses.replace(this_machine(), cpu_has_bf16=False)
    register(make_cells([config], here))
    make_cells([config, dataclasses.replace(config, seed=1)], here)
    assert "start anew" not in caplog.text
    make_cells([config], dataclasses.replace(here, cpu_has_bf16=True))
    assert "was fp32 and is now bf16 (pass train.precision=fp32" in caplog.text
    text.write_text("five six seven " * 200)
    make_cells([config], here)
    assert "1 run(s) start anew beside earlier ones, because the corpus was" in caplog.text


def test_a_variants_argument_at_its_default_makes_no_new_run():
    configs = [tiny_config("norm=layernorm", *more) for more in ([], ["+norm.cap=null"])]
    assert len({cell.folder for cell in make_cells(configs, this_machine())}) == 1
