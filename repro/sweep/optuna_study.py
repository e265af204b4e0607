"""Lets the same command take up an Optuna search where it stopped."""

import logging
import random
import warnings

from hydra.utils import instantiate
from omegaconf import DictConfig

from repro.errors import UserError, first_line

log = logging.getLogger(__name__)


def resume_search(sweeper: DictConfig) -> list[str]:
    """Returns the overrides that make a search go on, where it would start afresh.

    A seeded sampler proposes the same trials again, and their folders answer without training. A
    named study in a `storage` has its trials already, and runs those that it lacks of `n_trials`.
    """
    if "optuna" not in sweeper._target_:
        return []
    overrides, seed = [], sweeper.sampler.get("seed") or 0
    if sweeper.storage is not None:
        stored, complete = _reopen_study(sweeper)
        # The old seed would propose the stored trials again.
        seed += stored
        overrides.append(f"hydra.sweeper.n_trials={max(0, sweeper.n_trials - complete)}")
    if "seed" in sweeper.sampler:
        overrides.append(f"hydra.sweeper.sampler.seed={seed}")
    else:
        random.seed(seed)  # the grid sampler has no generator of its own
    return overrides


def _reopen_study(sweeper: DictConfig) -> tuple[int, int]:
    """Queues the trials that were cut short. Returns the numbers of all and of complete trials."""
    import optuna
    from optuna.exceptions import ExperimentalWarning
    from optuna.trial import TrialState

    storage = sweeper.storage
    try:
        storage = optuna.storages.get_storage(
            instantiate(storage) if isinstance(storage, DictConfig) else storage
        )
    except Exception as error:
        raise UserError(
            f"Optuna cannot open hydra.sweeper.storage ({first_line(error)}). It takes a URL such "
            'as sqlite:///search.db, and needs the versions of `pip install ".[optuna]"`.'
        ) from error
    if sweeper.study_name not in {s.study_name for s in optuna.get_all_study_summaries(storage)}:
        return 0, 0
    study = optuna.load_study(sweeper.study_name, storage)
    trials = study.trials
    complete = [trial.params for trial in trials if trial.state == TrialState.COMPLETE]
    queued = [t.system_attrs.get("fixed_params") for t in trials if t.state == TrialState.WAITING]
    for trial in trials:
        # The grid sampler goes back to its unfinished points by itself.
        is_grid = "grid_id" in trial.system_attrs
        if trial.params and not is_grid and trial.params not in complete + queued:
            with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
                study.enqueue_trial(trial.params)
            queued.append(trial.params)
    log.info("The study has %d of its %d trials.", len(complete), sweeper.n_trials)
    return len(trials), len(complete)
