"""Turns the outputs of scripts/gpu-check and experiment=gpu_quick into results/gpu/."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from repro.curves.study import Study, load_study
from repro.errors import UserError
from repro.files.writing import read_json, write_json, write_text
from repro.report.build import write_report
from repro.store.records import Record
from repro.store.run_folder import RunFolder
from repro.sweep.speeds import speeds
from repro.text import size_label
from studies import gpu_profile
from studies.benchmark import BENCHMARK_FORMAT
from studies.benchmark_tables import render
from studies.gpu_check import CHECK_FORMAT, RESULTS_FILE, benchmark_file
from studies.publishing import hardware, markdown_table, study_tables
from studies.sweeps import RESULTS

PUBLISHED = RESULTS / "gpu"


def publish(check_file: Path, sweep: Path, out: Path) -> None:
    checks = read_json(check_file, CHECK_FORMAT)
    if checks is None:
        raise UserError(f"{check_file} is missing or damaged. Run scripts/gpu-check first.")
    study = load_study([sweep])
    folders = [run.folder for run in study.runs if run.folder and run.is_finished]
    origins = [folder.result().provenance for folder in folders]
    devices = {checks["device"], *(origin["device"] for origin in origins)}
    if "cpu" in devices and out.resolve() == PUBLISHED.resolve():
        raise UserError("These outputs are a rehearsal on the CPU. Send them elsewhere with --out.")
    write_report(study, out, with_page=False)
    write_json(out / "checks.json", checks)
    parts = [_sweep(study, folders, origins), _checks(checks)]
    if benchmark := read_json(benchmark_file(check_file), BENCHMARK_FORMAT):
        write_json(out / "benchmark.json", benchmark)
        parts += ["## Against plain loops", render(benchmark)["sizes"]]
    if "profile" in checks:
        parts += ["## Profile", gpu_profile.render(checks["profile"])]
    figures = [f"![{path.stem}]({path.name})" for path in sorted(out.glob("*.png"))]
    write_text(out / "README.md", "\n\n".join([*parts, *figures]) + "\n")


def _sweep(study: Study, folders: list[RunFolder], origins: list[Record]) -> str:
    machines = sorted({f"{hardware(o)}, on the {o['device']}, at `{o['commit']}`" for o in origins})
    rows = [["parameters", "tokens a second", "MFU"]] + [
        [size_label(s["size"]), f"{s['tokens_per_second']:,.0f}", s["mfu"] and f"{s['mfu']:.1%}"]
        for s in speeds(folders)
    ]
    return (
        "# On a GPU\n\n- Commands: `scripts/gpu-check`, `repro train -m experiment=gpu_quick` and "
        f"`scripts/gpu-results`\n- Runs: {len(folders)} of {len(study.runs)} finished\n"
        f"- Hardware: {'; '.join(machines)}\n\n{study_tables(study)}\n\n## Speed\n\n"
        + markdown_table([[cell or "peak not known" for cell in row] for row in rows])
    )


def _checks(checks: Record) -> str:
    counts = Counter(row["outcome"] for row in checks["checks"])
    rows = [
        [" ".join(cell.replace("|", "/").split()) for cell in row.values()]
        for row in checks["checks"]
        if row["outcome"] != "not reached"
    ]
    return (
        f"## Checks\n\n{', '.join(f'{n} {outcome}' for outcome, n in counts.items())}.\n\n"
        + markdown_table([["case", "path", "outcome", "detail"], *rows])
    )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("scripts/gpu-results", description=__doc__)
    parser.add_argument("--check", type=Path, default=RESULTS_FILE, help="default: %(default)s")
    parser.add_argument("--sweep", type=Path, default="outputs/gpu_quick")
    parser.add_argument("--out", type=Path, default=PUBLISHED)
    args = parser.parse_args(arguments)
    try:
        publish(args.check, args.sweep, args.out)
    except UserError as error:
        sys.exit(f"error: {error}")
    print(args.out / "README.md")


if __name__ == "__main__":
    main(sys.argv[1:])
