"""Checks every run of a sweep, and estimates its time, memory and disk. Trains nothing."""

import shlex
from collections.abc import Callable

from repro.cli.options import read_sweep
from repro.config.schema import Config
from repro.sweep import costs
from repro.sweep.cells import make_cells
from repro.sweep.command_runner import CommandRunner
from repro.sweep.machine import this_machine
from repro.sweep.runner import unfinished, unfinished_stacks
from repro.sweep.stacking import form_stacks, lease_workers
from repro.terminal import notes_last
from repro.text import counted, duration, listed, printable


def main(arguments: list[str]) -> None:
    configs = read_sweep("plan", __doc__, arguments, lambda n: print(f"cells    {n}", flush=True))
    with notes_last():
        (_print_commands if configs[0].command.argv else _print_plan)(configs)


def _print_commands(configs: list[Config]) -> None:
    runner = CommandRunner()
    cells = list({cell.folder: cell for cell in runner.plan(configs)}.values())
    left = unfinished(cells)
    print(f"runs     {len(cells)}, of which {len(cells) - len(left)} are finished")
    print(f"trials   {len(runner.slots(configs[0].run))} at once")
    print(f"files    {printable(listed([str(path) for path in cells[0].files])) or 'none'}")
    for cell in left[:1]:
        print(f"first    {printable(shlex.join(cell.argv))}")


def _print_plan(configs: list[Config]) -> None:
    from repro.sweep.estimate import estimate_seconds

    machine = this_machine()
    stacks = form_stacks(make_cells(configs, machine), machine)
    workers, left = lease_workers(stacks, machine), unfinished_stacks(stacks)
    cells = [cell for stack in left for cell in stack]
    total = sum(map(len, stacks))
    print(f"runs     {total}, of which {total - len(cells)} are finished")
    if not left:
        return
    busy, first = min(len(workers), len(left)), cells[0].config
    mode = (
        f"{first.run.device}, {first.train.precision}, "
        f"{'compiled' if first.run.compile else 'not compiled'}"
    )
    widest, team = counted(max(map(len, left)), "run"), counted(busy, "worker")
    print(f"stacks   {len(left)}, of up to {widest} at once, on {team}: {mode}")

    def at_once(cost: Callable[[Config, int], int]) -> int:
        return busy * max(len(s) * cost(s[0].config, s[0].corpus.vocab_size) for s in left)

    memory = at_once(costs.run_bytes) + (busy + 0.5) * costs.PROCESS_BYTES
    logs = sum(costs.log_bytes(cell.config) for cell in cells) / 2**20
    kept = sum(costs.kept_bytes(cell.config, cell.corpus.vocab_size) for cell in cells) / 2**20
    saved = at_once(costs.checkpoint_bytes) / 2**20
    print(f"memory   {memory / 2**30:.1f} GB")
    print(
        f"disk     {logs:.1f} MB of logs, {kept:.1f} MB of final weights, and up to {saved:.1f} MB "
        "of checkpoints"
    )
    seconds, compiling = estimate_seconds(left, workers)
    print(f"time     {duration(seconds)} on this machine, of which {duration(compiling)} compiling")
