"""`repro train -m` and `repro search` as functions. The commands call these."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from html import escape
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig

from repro.api.overrides import Argv, Overrides, as_overrides
from repro.api.study import PathLike, Study, frame
from repro.config.compose import make_loader
from repro.curves import study as core
from repro.errors import Interrupted
from repro.report import tables
from repro.report.build import publish, write_report
from repro.report.trouble import trouble_by_cause
from repro.search.setting import Answer
from repro.search.words import describe_answers
from repro.sweep.hydra_app import Swept, train_sweep
from repro.terminal import begin_command
from repro.text import paragraphs

if TYPE_CHECKING:
    from pandas import DataFrame


class SearchResult(list[Answer]):
    """An answer for each setting, with the fields of `repro search --json`."""

    def __init__(self, answers: Sequence[Answer], advice: str, study: Study) -> None:
        super().__init__(answers)
        self.advice, self.study = advice, study

    @property
    def table(self) -> "DataFrame":
        return frame([*map(asdict, self)])

    def __repr__(self) -> str:
        return self.advice

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{escape(self.advice)}</pre>'


def run_sweep(
    *overrides: Overrides,
    command: Argv = (),
    config_dir: PathLike | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Study:
    """Trains a sweep or resumes it, writes its report, and returns the study of its folder.

    Overrides are text as on the command line, or mappings and keywords, in which a list is swept.
    `command` is a program of yours to train with. `verbose` prints the results. Bad input raises
    UserError. If runs crash, RunsFailed follows the report, and `load_study` reads the others.
    """
    return _sweep(as_overrides(overrides, command, settings), config_dir, verbose)[1]


def run_search(
    *overrides: Overrides,
    command: Argv = (),
    config_dir: PathLike | None = None,
    verbose: bool = False,
    tolerance: float | None = None,
    margin: float | None = None,
    noise: float | None = None,
    runs: int | None = None,
    **settings: Any,
) -> SearchResult:
    """Finds each setting's best and largest usable LR. The arguments are as for `run_sweep`."""
    options = {"tolerance": tolerance, "margin": margin, "noise": noise, "runs": runs}
    settings |= {f"hydra.sweeper.{k}": value for k, value in options.items() if value is not None}
    texts = as_overrides(["hydra/sweeper=search", *overrides], command, settings)
    swept, study = _sweep(texts, config_dir, verbose)
    return SearchResult(swept.answers, _answers_text(swept), study)


def _sweep(overrides: list[str], config_dir: PathLike | None, verbose: bool) -> tuple[Swept, Study]:
    begin_command()
    with _as_a_guest():
        loader = make_loader(None if config_dir is None else os.fspath(config_dir))
        swept = train_sweep(loader, overrides)
        from repro.sweep.conclusion import conclude  # only now, so that a mistake shows at once

        def show(study: core.Study, folder: Path) -> None:
            if verbose:
                results = _answers_text(swept) or tables.printed(study)
                publish(
                    study, folder, text=paragraphs(results, trouble_by_cause(study), swept.best)
                )
            else:
                write_report(study, folder)

        margin, noise = (swept.goal.margin, swept.goal.noise) if swept.goal else (None, None)
        study, *others = conclude(swept.cells, swept.out_dirs, show, margin, noise)
    if others:
        study = core.load_study(sorted(swept.out_dirs), margin, noise=noise)
    return swept, Study(study)


def _answers_text(swept: Swept) -> str:
    return describe_answers(swept.answers, swept.goal.tolerance) if swept.goal else ""


@contextmanager
def _as_a_guest() -> Iterator[None]:
    """Leaves the calling program as it was, and lets Ctrl-C reach it as usual."""
    main, hydra = sys.modules["__main__"], HydraConfig.instance()
    before = getattr(main, "__spec__", None), hydra.cfg
    # Under this name, a worker process does not run the caller's script again.
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    except Interrupted as stop:
        if stop.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
    finally:
        main.__spec__, hydra.cfg = before
