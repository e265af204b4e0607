"""Each claim's test is shown made-up worlds, on its real grid, in which it is true and false."""

import math
import random
import shutil
from functools import cache

import pytest
from helpers import ROOT

from repro.analysis.runs import Run
from repro.analysis.verdict import decide
from repro.config.identity import curve_settings, settings
from repro.config.schema import PlantConfig
from repro.curves.curve import Estimate
from repro.curves.study import make_study
from repro.store.records import Facts, Header, Logs
from studies import publishing, scorecard
from studies.claims import CLAIMS, INCONCLUSIVE, NOT_REPRODUCED, REPRODUCED, all_of, within
from studies.scorecard import judge, tally
from studies.sweeps import sweep_configs

configs_of = cache(sweep_configs)


def size_of(config):
    return 12 * config.model.width**2 * config.model.depth


def is_bare(c):
    return c.norm["name"] == "none"


def edge(c):
    """The LR above which a bare run fails: it falls with size."""
    return 0.03 * (size_of(c) / 24576) ** -0.5


def bowl(c, edge=0.01, slope=0.5):
    return 1.5 + max(0.05 * math.log(edge / c.optim.lr), slope * math.log(c.optim.lr / edge))


def steeper_where(condition):
    return {"loss": lambda c: bowl(c, slope=0.5 if condition(c) else 0.25)}


def growth(norms):
    def probes(c):
        return [{key: [[1.0]] for key in ("q_norm", "k_norm", "max_logit")}] * 2 + [
            {"q_norm": [[norms]], "k_norm": [[norms]], "max_logit": [[1e4]]}
        ]

    return {"probes": probes}


def drift(log_z, harm):
    return {
        "loss": lambda c: 2 + harm * (c.loss.z_loss == 0),
        "probes": lambda c: [{"log_z_rms": 10 if c.loss.z_loss else log_z}],
    }


def spikes(with_norm, harm=0.3):
    def losses(c):
        height = 1 if is_bare(c) or with_norm else 0
        return [0.1] * 50 + [0.1 + height] * 50

    return drift(50, harm) | {"losses": losses}


def early_logits(of_the_largest):
    """Logits are a power of the LR over the edge. The largest size's edge can be elsewhere."""

    def loss(c):
        return bowl(c, edge(c) * (of_the_largest if c.model.width == 256 else 1))

    def probes(c):
        logit = 50 * (c.optim.lr / edge(c)) ** 2 * (1 + c.seed / 50)
        return [{"step": c.train.steps, "max_logit": [[logit]]}]

    return {"loss": loss, "probes": probes}


def gradients(scale, cost_of_eps):
    return {
        "loss": lambda c: 3 + cost_of_eps * math.log10(c.optim.eps),
        "probes": lambda c: [{"grad_rms": [scale / size_of(c) / c.optim.lr]}],
    }


def mup(holds_still):
    def loss(c):
        moves = c.model.width == 128 and not (c.optim.mup_base_width and holds_still)
        return bowl(c, 0.003 if moves else 0.01, 0.5 if is_bare(c) else 0.25)

    return {"loss": loss}


def timings(eager, compiled):
    def rounds(cost):
        return {"none": [1.0] * 3, "layernorm": [1 + cost + d for d in (-1e-3, 0, 1e-3)]}

    return {"timings": {"eager": rounds(eager), "compiled": rounds(compiled)}}


def slopes(bare, normed):
    """Each is the power of the size by which that variant's curve steepens."""
    return {
        "loss": lambda c: bowl(
            c, 0.01, 0.3 * (size_of(c) / 1e5) ** (bare if is_bare(c) else normed)
        )
    }


# By claim: a world in which it is true, and then some in which it is false.
WORLDS = {
    1: [
        {"loss": lambda c: bowl(c, edge(c), 0.5 if is_bare(c) else 0.1)},
        {"loss": lambda c: bowl(c, 1e-4 / edge(c), 0.5 if is_bare(c) else 0.1)},
        {"loss": lambda c: bowl(c, edge(c), 0.2 if is_bare(c) else 0.5)},
        {"loss": lambda c: bowl(c, edge(c), 0.5 if is_bare(c) else 0.1) + 0.1 * is_bare(c)},
    ],
    2: [growth(norms=90), growth(norms=10)],
    3: [drift(log_z=50, harm=0.3), drift(log_z=50, harm=0), drift(log_z=11, harm=0.3)],
    4: [steeper_where(lambda c, w=w: c.optim.warmup == w) for w in (0.05, 0.25)],
    5: [steeper_where(lambda c, d=d: c.optim.decay == d) for d in ("coupled", "independent")],
    6: [steeper_where(lambda c: c.model.depth > 2), steeper_where(lambda c: c.model.width > 32)],
    7: [mup(holds_still=True), mup(holds_still=False)],
    8: [
        {"loss": lambda c, n=worse: bowl(c) + 0.05 * (c.norm["name"] == n)}
        for worse in ("layernorm_full", "layernorm")
    ],
    9: [early_logits(1), early_logits(0.2)],
    10: [
        {"loss": lambda c, s=s: 2 + s * math.log10(c.norm["kappa"])} for s in (0.2, 0.05, -0.2)
    ],
    11: [gradients(1e-3, 0.02), gradients(1e-3, -0.02)],
    12: [
        {"loss": lambda c: bowl(c, 0.003, 0.5 if is_bare(c) else 0.08)},
        {"loss": lambda c: bowl(c, 0.003, 0.5 if is_bare(c) else 0.4)},
        {"loss": lambda c: bowl(c, 0.003 if is_bare(c) else 0.03)},
    ],
    13: [timings(0.04, 0.01), timings(0.07, 0.01), timings(0.04, 0.06)],
    14: [spikes(with_norm=True), spikes(with_norm=False)],
    15: [slopes(0.2, 0.2), slopes(0.2, -0.2), slopes(-0.2, 0.2)],
}  # fmt: skip


def made_up_run(c, world, noise):
    loss = world.get("loss", bowl)(c) + noise
    steps = [{"step": i, "loss": x} for i, x in enumerate(world.get("losses", lambda c: [])(c))]
    stored, facts = settings(c, "corpus"), Facts(size_of(c), bigram_loss=2.45)
    logs = Logs(Header("trainer", stored, facts), steps, world.get("probes", lambda c: [])(c))
    return Run(
        str(stored), "here", curve_settings(stored), c.optim.lr, c.seed, status="finished",
        init_loss=9, final_loss=loss, verdict=decide(init_loss=9, final_loss=loss),
        facts=facts, kept_logs=logs, is_damaged=True,
    )  # fmt: skip


def judged(number, world, noise=0.002, seeds=None):
    claim, draw = CLAIMS[number - 1], random.Random(0).gauss
    studies = [
        make_study(
            [made_up_run(c, world, draw(0, noise)) for c in configs[: seeds_of(configs, seeds)]]
        )
        for configs in (sorted(configs_of(sweep), key=lambda c: c.seed) for sweep in claim.sweeps)
    ]
    return judge(claim, studies, world.get("timings"))


def seeds_of(configs, seeds):
    return seeds and seeds * len(configs) // len({c.seed for c in configs})


@pytest.mark.slow
@pytest.mark.parametrize("number", [claim.number for claim in CLAIMS])
def test_a_claim_is_reproduced_where_it_is_true_and_not_where_it_is_false(number):
    true, *false = WORLDS[number]
    assert false and judged(number, true)["outcome"] == REPRODUCED
    assert [judged(number, world)["outcome"] for world in false] == [NOT_REPRODUCED] * len(false)


@pytest.mark.parametrize("number", [4, 6, 8, 15])
def test_noise_alone_settles_nothing(number):
    assert judged(number, {}, noise=0.05)["outcome"] == INCONCLUSIVE


@pytest.mark.parametrize("number", [1, 4, 15])
def test_two_seeds_are_too_few(number):
    row = judged(number, WORLDS[number][0], noise=0, seeds=2)
    assert (row["seeds"], row["outcome"]) == (2, INCONCLUSIVE)


def test_qk_norm_is_not_judged_on_drift_that_does_no_harm():
    assert judged(14, spikes(with_norm=True, harm=0))["outcome"] == INCONCLUSIVE


def test_coupled_decay_gets_the_better_of_two_grids():
    """Its curve is independent decay's, one grid step lower, so neither is the more sensitive."""
    grid = sorted({c.optim.lr for c in configs_of("claim05_decay")})

    def loss(c):
        return 1.5 + 0.05 * (grid.index(c.optim.lr) + (c.optim.decay == "coupled") - 3) ** 2

    row = judged(5, {"loss": loss})
    assert row["outcome"] == INCONCLUSIVE and "grid is 0.0001 to 0.1" in row["our figures"]


def test_claims_4_to_8_have_the_papers_settings():
    """Sections 3.2.1 to 3.2.5 of arXiv 2309.14322."""
    configs = {n: configs_of(CLAIMS[n - 1].sweeps[0]) for n in range(4, 9)}
    assert {c.norm["name"] for n in (4, 5, 6) for c in configs[n]} == {"layernorm"}
    assert {c.model.head_dim for n in (6, 7) for c in configs[n]} == {16}
    assert {c.norm["center"] for c in configs[8]} == {True}
    decays = {(c.optim.decay, c.optim.weight_decay) for c in configs[5]}
    assert decays == {("independent", 1e-4), ("coupled", 0.1)}


def test_eps_is_not_judged_while_gradients_stay_far_above_it():
    assert judged(11, gradients(10, 0.02))["outcome"] == INCONCLUSIVE


def test_an_interval_decides_only_from_one_side():
    assert [within(Estimate(0, low, low + 2), low=0) for low in (1, -1, -3)] == [
        REPRODUCED, INCONCLUSIVE, NOT_REPRODUCED,
    ]  # fmt: skip
    assert all_of(REPRODUCED, INCONCLUSIVE, NOT_REPRODUCED) == NOT_REPRODUCED


def test_the_papers_claims_are_counted_apart():
    rows = [judged(number, WORLDS[number][0]) for number in (2, 3, 13)]
    assert (
        tally(rows) == "Of the paper's 2 claims: 2 reproduced. Of 1 common beliefs: 1 reproduced."
    )


def test_a_test_reads_every_claims_experiment_and_no_fault_is_injected():
    sweeps = {sweep for claim in CLAIMS for sweep in claim.sweeps}
    shipped = {path.stem for path in ROOT.glob("configs/experiment/claim*.yaml")}
    assert shipped <= {sweep.split()[0] for sweep in sweeps}
    assert {c.plant for sweep in sweeps for c in configs_of(sweep)} == {PlantConfig()}


def test_judging_one_claim_again_keeps_the_others(tmp_path, monkeypatch):
    published = ROOT / "results/claims"
    folder = shutil.copytree(published, tmp_path / "claims")
    for module in (scorecard, publishing):
        monkeypatch.setattr(module, "RESULTS", tmp_path)
    scorecard.publish(timings(0.2, 0.01)["timings"], only=[13])

    assert (folder / "runs.csv").read_bytes() == (published / "runs.csv").read_bytes()
    old, new = ((each / "scorecard.csv").read_text().splitlines() for each in (published, folder))
    (changed,) = (after for before, after in zip(old, new, strict=True) if before != after)
    assert changed.startswith("13,") and NOT_REPRODUCED in changed
    page = (folder / "README.md").read_text()
    assert page.split("\n\n")[:2] == (published / "README.md").read_text().split("\n\n")[:2]
    assert "it costs 20.0" in page
