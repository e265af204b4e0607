"""What the guards against spikes do for spikes that arise by themselves."""

from statistics import fmean, median

from repro.analysis.runs import Run
from repro.store.records import Record
from studies.natural_failures import HARM_NATS, SMOOTHING_STEPS, largest_rise
from studies.publishing import Blocks, markdown_table, write_csv, write_page
from studies.sweeps import RESULTS, study_of

# The last two are the plain remedies, for comparison.
GUARDS = (
    "", "optim.skip_steps=true", "optim.zclip=true", "optim.update_clip=true", "optim.clip=1",
    "optim.beta2=0.95",
)  # fmt: skip
LAST_STEPS = 200


def measure(guard: str, run: Run) -> Record:
    assert run.logs is not None and run.verdict is not None
    steps = run.logs.metrics
    return {
        "guard": guard,
        "seed": run.seed,
        "largest_rise": largest_rise(run),
        "last_training_loss": fmean(step["loss"] for step in steps[-LAST_STEPS:]),
        "skipped_steps": sum(bool(step.get("skipped")) for step in steps),
        "verdict": run.verdict.name,
        "cause": run.cause,
    }


def render(rows: list[Record]) -> str:
    lines = [["guard", "runs harmed", "largest rise", "last training loss", "steps skipped"]]
    for guard in GUARDS:
        own = [row for row in rows if row["guard"] == guard]
        rises = [row["largest_rise"] for row in own]
        lines.append(
            [
                f"`{guard}`" if guard else "none",
                f"{sum(not rise <= HARM_NATS for rise in rises)} of {len(own)}",
                f"{median(rises):.2f} ({min(rises):.2f} to {max(rises):.2f})",
                f"{median(row['last_training_loss'] for row in own):.3f}",
                f"{median(row['skipped_steps'] for row in own):g}",
            ]
        )
    return markdown_table(lines)


def publish() -> Blocks:
    sweeps = {guard: f"natural_spikes {guard}".strip() for guard in GUARDS}
    rows = [measure(guard, run) for guard, sweep in sweeps.items() for run in study_of(sweep).runs]
    (RESULTS / "guards").mkdir(exist_ok=True)
    write_csv(RESULTS / "guards" / "runs.csv", rows)
    body = (
        "Each row is `repro train -m experiment=natural_spikes` with one override. The model "
        "memorises its text, so only the training loss is of interest. A run is harmed if that "
        f"loss, averaged over {SMOOTHING_STEPS} steps, rises over {HARM_NATS} nats above its "
        f"lowest value so far. The last loss is the mean of {LAST_STEPS} steps. Figures are "
        f"medians over seeds, with their range.\n\n{render(rows)}"
    )
    write_page("guards", "Guards on natural spikes", body, list(sweeps.values()))
    return {}
