"""A folder of results/: its report, and a page that says how it was made."""

from collections.abc import Iterable, Sequence

from repro.curves.study import Study
from repro.files.writing import write_text
from repro.report.build import write_report
from repro.sweep.cells import Cell
from studies.markdown import hardware
from studies.sweeps import RESULTS, cells_of, study_of

MAX_SWEEPS_LISTED = 3


def origins(cells: Iterable[Cell]) -> tuple[set[str], set[str]]:
    """The commits, and the hardware, that trained these runs."""
    each = [(cell.folder.result() or {})["provenance"] for cell in cells]
    return {o["commit"] for o in each}, {f"{hardware(o)}, on the {o['device']}" for o in each}


def origin_facts(commits: set[str], machines: set[str]) -> list[str]:
    return [
        f"Trained at commit {', '.join(f'`{commit}`' for commit in sorted(commits))}",
        f"Hardware: {'; '.join(sorted(machines))}",
    ]


def write_page(
    name: str, title: str, body: str, sweeps: Sequence[str], more: Sequence[Cell] = ()
) -> None:
    cells = {cell.folder: cell for cell in [*more, *(c for s in sweeps for c in cells_of(s))]}
    listed = sweeps if len(sweeps) <= MAX_SWEEPS_LISTED else ()
    facts = [f"Sweep: `repro train -m experiment={sweep}`" for sweep in listed]
    facts += [f"Runs: {len(cells)}", *origin_facts(*origins(cells.values()))]
    write_readme(name, title, facts, body)


def write_readme(name: str, title: str, facts: Sequence[str], body: str) -> None:
    listed = "\n".join(f"- {fact}" for fact in [f"Command: `scripts/results {name}`", *facts])
    figures = [f"![{path.stem}]({path.name})" for path in sorted((RESULTS / name).glob("*.png"))]
    text = "\n\n".join([f"# {title}", listed, body, *figures])
    write_text(RESULTS / name / "README.md", f"{text}\n")


def report(name: str, *sweeps: str) -> Study:
    study = study_of(*sweeps)
    write_report(study, RESULTS / name, with_page=False)
    return study
