"""The Runner that trains in stacks on this machine."""

from collections.abc import Sequence
from dataclasses import replace

from repro.analysis.names import names_in_sweep
from repro.config.schema import Config
from repro.sweep.cells import Cell, make_cells
from repro.sweep.compile_ahead import compiling_ahead, plan_helpers
from repro.sweep.pool import run_in_pool
from repro.sweep.progress import StackProgress
from repro.sweep.runner import Runner, announce, unfinished_stacks
from repro.sweep.signals import stop_signals
from repro.sweep.stack_training import run_stack
from repro.sweep.stacking import as_stack, form_stacks, lease_workers
from repro.sweep.worker import Worker
from repro.tracking.launch import mirrored


class LocalRunner(Runner[Cell]):
    def plan(self, configs: Sequence[Config]) -> list[Cell]:
        return make_cells(configs, self.machine)

    def stacks(self, cells: Sequence[Cell]) -> list[list[Cell]]:
        return form_stacks(cells, self.machine)

    def workers(self, stacks: Sequence[Sequence[Cell]]) -> list[Worker]:
        return lease_workers(stacks, self.machine)

    def train(self, cells: Sequence[Cell]) -> None:
        if not (stacks := self.stacks(cells)):
            return
        cells = [cell for stack in stacks for cell in stack]
        names = names_in_sweep([cells[0].folder]) if self.is_whole_command else {}
        queue = [
            [replace(cell, name=names.get(cell.folder, "")) for cell in stack]
            for stack in unfinished_stacks(stacks)
        ]
        announce(cells)
        workers = self.workers(stacks)[: len(queue)]
        helpers = plan_helpers(queue, workers, self.machine) if queue else []
        progress = StackProgress(cells, queue, len(workers))

        with (
            stop_signals() as stop,
            mirrored([(cell.folder, cell.config.wandb) for cell in cells], self.is_whole_command),
            compiling_ahead(helpers) as start_helpers,
            progress.shown(),
        ):

            def on_progress(name: str, step: int) -> None:
                progress.note(name, step)
                # No sooner, or a helper could take a GPU that admits only one process.
                if progress.stacks_begun >= len(workers):
                    start_helpers()

            # A GPU's fault spoils a whole process, so even its only worker gets one.
            if len(workers) > 1 or any(worker.gpu is not None for worker in workers):
                run_in_pool(queue, workers, stop, on_progress)
            else:
                while queue:
                    left = run_stack(queue.pop(0), workers[0], stop, on_progress)
                    queue = [*left.crashed, *queue, *left.busy]


class OneStackRunner(LocalRunner):
    """Trains all its runs together, as the command that submitted this job planned them."""

    def stacks(self, cells: Sequence[Cell]) -> list[list[Cell]]:
        return [as_stack(cells)]
