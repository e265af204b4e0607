"""Which settings make a new run, a new stack, a new curve or a new panel."""

import dataclasses
from typing import Annotated

import pytest
from helpers import tiny_config

from repro.config import identity
from repro.config.fields import Role
from repro.config.identity import curve_settings, folder_name, panel_keys, program_key, settings
from repro.config.schema import Config, OptimConfig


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
