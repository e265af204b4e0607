"""What printed lines give, and what in them rules `stable` out."""

import math

import numpy as np
import pytest

from repro.errors import UserError
from repro.report.findings import diagnose

STEPS = range(10, 1010, 10)
CALM = [round(2.5 + 4 * math.exp(-step / 100) + 0.01 * math.sin(step), 4) for step in STEPS]
BLOWN = CALM[:60] + [9.0] * 40


def lines(losses=CALM, form="step {} loss {}", steps=STEPS):
    return "".join(form.format(*point) + "\n" for point in zip(steps, losses, strict=False))


@pytest.fixture
def read(tmp_path):
    def run(text, **options):
        (tmp_path / "out.log").write_text(text)
        return diagnose(tmp_path / "out.log", **options)

    return run


def names(found):
    return " ".join((each.verdict or each.so_far).name for each in found)


def validations(values):
    """Follows every tenth loss with a validation."""
    tens = (lines(CALM[at:], steps=STEPS[at : at + 10]) for at in range(0, 100, 10))
    return "".join(f"{ten}Test: loss {value}\n" for ten, value in zip(tens, values, strict=True))


def ranks(last):
    def of_step(step, loss, own):
        return lines([loss] * 63 + [own], f"[rank{{}}] step {step} loss {{}}", range(64))

    return "".join(map(of_step, STEPS, CALM, last))


WELL = [loss + 0.1 for loss in CALM[9::10]]
RESUMED = lines(CALM[50:], steps=STEPS[50:])
EPOCHS = "".join(lines(CALM[25 * at :][:25]) + f"epoch {at} done\n" for at in range(4))
LOGS = {
    "a NaN that passed": (lines([*CALM[:50], math.nan, *CALM[51:]]), "unclear"),
    "a NaN in words": (lines() + "ValueError: NaN loss, restoring the best weights", "diverged"),
    "a warning that passed": (lines(CALM[:50]) + "Loss is not finite\n" + RESUMED, "unclear"),
    "no NaN": (lines() + "no NaN loss was seen\nbest loss: inf\nprecision: nan", "stable"),
    "the loss scale's floor": (lines() + "Exception: loss scale at its minimum", "diverged"),
    "a part of the loss": (lines(form="step {} loss {} aux_loss nan"), "unclear"),
    "two losses on a line": (lines() + "step 1010 loss 2.5step 1010 loss nan", "unclear"),
    "a new form": (lines(CALM[:60]) + lines([9] * 40, "it {} loss {}", STEPS[60:]), "diverged"),
    "a last line of another form": (lines() + "giving up with loss=9.1", "unclear"),
    "losses that cannot be read": (lines() + "loss: ******\n" * 9, "unclear"),
    "a setting alone": ("z_loss = 0.001\n" + lines(form="{} {}"), "unclear"),
    "closing lines": (lines() + "step 1010: score 0.3\nsaved step 1010\nmean loss 2.9", "stable"),
    "validations": (validations(WELL), "stable"),
    "summed validations": (validations([1000 * loss for loss in WELL]), "stable"),
    "a validation that blew up": (validations([*WELL[:9], 9]), "unclear"),
    "a validation that came back": (validations([*WELL[:6], 9, *WELL[7:]]), "unclear"),
    "validations that climb": (validations(np.linspace(3.5, 6, 10).tolist()), "unclear"),
    "one high validation": (lines() + "final val loss 9", "unclear"),
    "a dead validation": (validations([*WELL[:9], "nan"]), "diverged"),
    "healthy ranks": (ranks(CALM), "stable"),
    "one rank dies": (ranks(CALM[:60] + [math.nan] * 40), "diverged"),
    "one rank blows up": (ranks(BLOWN), "unclear"),
    "a restart": (lines(CALM[:70]) + lines(CALM[10:], steps=STEPS[10:]), "stable"),
    "a restart after a blow-up": (lines(BLOWN[:70]) + RESUMED, "spiked"),
    "a blow-up after a restart": (lines() + lines(BLOWN[50:80], steps=STEPS[50:]), "diverged"),
    "stages": (lines(BLOWN) + "step 0 val loss 7\n" + lines(), "diverged stable"),
    "an opening validation": (("step 0 val loss 7\n" + lines()) * 2, "stable stable"),
    "an unmarked epoch": (lines() + lines([4.5, 4.6, 4.4] * 20), "stable unclear"),
    "epochs named at their end": (EPOCHS, "stable"),
}  # fmt: skip


@pytest.mark.parametrize(("text", "expected"), LOGS.values(), ids=LOGS)
def test_every_line_counts(read, text, expected):
    assert names(read(text)) == expected


@pytest.mark.parametrize(
    "form",
    [
        "[step={0}/1000]\n    train/CrossEntropyLoss={1}",
        "step {0}\n\tloss: {1}\nEvaluation:\n\tstep 1 loss: 3\n\tstep 2 loss: 3",
        "Average loss at step {0}: {1}",
        "Iteration {0} (2.2 iter/s), loss = {1}\n  output #0: loss = 1.0",
        "step {0}, avg loss so far is {1}",
        "step {0} loss:[ {1}]",
        " 9%|#| 7/80 [00:01<00:09, 9.1it/s]{{'loss': {1}, 'step': {0}}}",
        '{{"step": {0}, "loss": {1}}}\nsaved',
    ],
)
def test_the_steps_and_losses_are_those_that_were_printed(read, form):
    (found,) = read(lines(form=form))
    assert (found.log.steps.tolist(), found.log.losses.tolist()) == ([*STEPS], CALM)


def test_nanogpt_ends_in_its_validation_loss(read):
    evaluation = "step {}: train loss 2.6, val loss {}\n".format
    *first, last = lines(form="iter {}: loss {}, time 3.00ms").splitlines(keepends=True)
    (found,) = read(evaluation(0, 6.9) + "".join(first) + evaluation(1000, 2.7) + last)
    assert found.log.losses.tolist() == CALM
    assert (found.log.validations, found.final_loss) == ({0: 6.9, 1000: 2.7}, 2.7)


def test_the_validation_loss_can_be_judged_as_the_reason_says(read):
    text = validations([*WELL[:8], 9, 9])
    assert "--loss-column 'val loss'" in read(text)[0].so_far.reason
    assert names(read(text, loss_column="val loss")) == "diverged"


def test_lines_are_counted(read):
    (found,) = read(lines() + "the loss looks fine\nloss scale 8\n")
    assert found.verdict.notes == (
        "100 of the 101 lines that name a loss were read, but not line 101",
    )


@pytest.mark.parametrize(
    "pattern", [r"s:(?P<step>\d+) t:(?P<loss>[\d.]+)", r"t:(?P<loss>[\d.]+) ;"]
)
def test_a_pattern_reads_the_whole_number(read, pattern):
    (found,) = read(lines([*CALM[:99], "2.75e+06"], "s:{} t:{} ;"), pattern=pattern)
    assert found.log.losses.tolist() == [*CALM[:99], 2.75e6]


def test_a_failed_log_gets_its_lr_jump_and_something_to_try(read):
    rates = [f"{loss} lr {1e-3 if at < 60 else 1e-2}" for at, loss in enumerate(BLOWN)]
    (found,) = read(lines(rates))
    assert found.cause == "lr_jump"
    assert "--compare" in found.next_step.command


def test_a_comparison_asks_for_lrs_and_takes_them(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, losses in zip(paths, (CALM, np.add(CALM, 0.5), CALM[:50]), strict=True):
        path.write_text(lines(losses))
    assert "--lrs" in diagnose(*paths, compare=True)[0].verdict.notes[-1]
    assert names(diagnose(*paths, lrs=[0.1, 0.3, 1])) == "stable degraded unclear"
    assert names(diagnose(*paths[:2], lrs=[0.3, 0.1])) == "stable stable"
    with pytest.raises(UserError, match="needs 3"):
        diagnose(*paths, lrs=[0.1])
