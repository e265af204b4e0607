"""A folder of results/: its report, and a page that says how it was made."""

from collections.abc import Sequence

from repro.analysis.study import Study
from repro.report.build import write_report
from repro.store.files import write_text
from repro.sweep.cells import Cell
from studies.markdown import hardware
from studies.sweeps import RESULTS, cells_of, study_of

MAX_SWEEPS_LISTED = 3


def write_page(
    name: str, title: str, body: str, sweeps: Sequence[str], more: Sequence[Cell] = ()
) -> None:
    cells = {cell.folder: cell for cell in [*more, *(c for s in sweeps for c in cells_of(s))]}
    origins = [(folder.result() or {})["provenance"] for folder in cells]
    commits = ", ".join(sorted({f"`{origin['commit']}`" for origin in origins}))
    machines = "; ".join(
        sorted({f"{hardware(origin)}, on the {origin['device']}" for origin in origins})
    )
    listed = sweeps if len(sweeps) <= MAX_SWEEPS_LISTED else ()
    facts = [
        f"- Command: `scripts/results {name}`",
        *(f"- Sweep: `repro train -m experiment={sweep}`" for sweep in listed),
        f"- Runs: {len(cells)}, trained at commit {commits}",
        f"- Hardware: {machines}",
    ]
    figures = [f"![{path.stem}]({path.name})" for path in sorted((RESULTS / name).glob("*.png"))]
    write_text(
        RESULTS / name / "README.md",
        "\n\n".join([f"# {title}", "\n".join(facts), body, *figures]) + "\n",
    )


def report(name: str, *sweeps: str) -> Study:
    study = study_of(*sweeps)
    write_report(study, RESULTS / name, with_page=False)
    return study
