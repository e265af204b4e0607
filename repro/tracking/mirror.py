"""The mirror process: follows run folders, and copies what appears in them to wandb.

It reads its order as one line of JSON. When its input closes, it sends the rest and exits. It tells
the command how it is getting on by writing events, which launch.py describes.
"""

import json
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from repro.analysis.runs import Run, read_folder
from repro.config.schema import WandbConfig
from repro.curves.grouping import CurveIndex
from repro.curves.study import Study, make_study
from repro.store.records import Record
from repro.store.run_folder import METRICS, RunFolder, find_runs
from repro.store.wandb_files import Destination
from repro.tracking.client import Client, finish_run, take_agent_run
from repro.tracking.follower import FinalVerdict, Follower
from repro.tracking.launch import REPORT

POLL_SECONDS, RETRY_SECONDS = 2.0, 30.0
# Opening and closing a run takes about six requests in a row, which is nearly all waiting.
THREADS = 32

Tell = Callable[..., None]
"""Sends the command an event."""


def send_report(client: Client, to: Destination, study: Study, final_loss: float | None) -> None:
    """Sends the report's tables and figures, as a wandb run of their own."""
    import wandb

    from repro.report.ownership import FIGURE
    from repro.report.tables import panel_table, run_rows

    out_dir = client.out_dir
    runs = run_rows(study)
    header = panel_table(study.panels[0])[0]
    curves = [[panel.title, *row] for panel in study.panels for row in panel_table(panel)[1:]]
    content = {
        "curves": wandb.Table(["panel", *header], curves),
        "runs": wandb.Table(
            list(runs[0]), [list(row.values()) for row in runs], allow_mixed_types=True
        ),
    }
    for path in sorted((out_dir / "report").glob("*.png")):
        if FIGURE.fullmatch(path.name):
            content[f"figures/{path.stem}"] = wandb.Image(str(path))
    run = client.open(out_dir, to, REPORT, "summary", {})
    run.log(content | ({"final_loss": final_loss} if client.agent_run and final_loss else {}))
    finish_run(run)


class Followers:
    """Polls many followers at once, and tells of each one's arrival or failure as it happens."""

    def __init__(self, followers: Sequence[Follower], verdicts: FinalVerdict, tell: Tell) -> None:
        self.left, self._verdicts, self._tell = set(followers), verdicts, tell
        self._failures_in_a_row = 0

    @property
    def is_stuck(self) -> bool:
        """Tells whether so much has failed that the fault lies with the server, not with a run."""
        return self._failures_in_a_row >= THREADS

    def follow(self, closed: threading.Event) -> None:
        """Polls until `closed` is set, and then once more to finish."""
        with ThreadPoolExecutor(THREADS) as pool:
            while not closed.wait(RETRY_SECONDS if self._failures_in_a_row else POLL_SECONDS):
                self._poll_all(pool, closed)
            self._poll_all(pool, closed)

    def _poll_all(self, pool: ThreadPoolExecutor, closed: threading.Event) -> None:
        self._failures_in_a_row = 0
        # Open runs come first, since wandb shows one as crashed if time runs out before it closes.
        followers = sorted(self.left, key=lambda each: (each.run is None, each.folder.path))
        polls = [pool.submit(self._poll, follower, closed) for follower in followers]
        steps = None
        while wait(polls, 1).not_done:
            before, steps = steps, sum(follower.sent_step for follower in followers)
            if before not in (None, steps):
                self._tell("progress")

    def _poll(self, follower: Follower, closed: threading.Event) -> None:
        name = follower.folder.path.name
        if self.is_stuck and follower.run is None:
            return
        try:
            if not follower.done:
                follower.poll(closed.is_set(), self._verdicts)
        except Exception as error:
            self._tell("failed", name, _reason(error))
            self._failures_in_a_row += 1
            # One that could not be opened is tried again, in case the outage passes.
            if follower.run is not None or closed.is_set():
                self.left.remove(follower)
            return
        if follower.done:
            self.left.remove(follower)
            self._tell("arrived", name)
            if follower.run is not None:
                self._failures_in_a_row = 0


class LiveVerdicts:
    """Judges a finished run as the report will, once the runs at lower LRs have finished too.

    It waits for them because an offline wandb run cannot be amended once it is closed.
    """

    def __init__(self, out_dir: Path, in_training: Iterable[RunFolder]) -> None:
        self.in_training, self._index = set(in_training), CurveIndex(find_runs(out_dir))

    def __call__(self, folder: RunFolder, waits: bool = True) -> Run | None:
        lower = self._index.at_lower_lrs(folder)
        if waits and any(f in self.in_training and not f.result().is_finished for f in lower):
            return None
        return self._index.judge(folder, None, [])


def _reason(error: Exception) -> str:
    """Logs the traceback, and returns the message in one line."""
    traceback.print_exception(error)
    return " ".join(str(error).split())[:400] or type(error).__name__


def _connect(
    out_dir: Path, configs: dict[Path, WandbConfig], closed: threading.Event, tell: Tell
) -> tuple[dict[Path, Destination], bool]:
    """Returns each folder's destination, and whether the login worked.

    It tries for as long as training lasts.
    """
    from repro.tracking.destination import Router

    routes = {}
    while True:
        try:
            router = Router(out_dir)
            try:
                if any(config.mode == "online" for config in configs.values()):
                    router.log_in()
            finally:
                # Also without a login, so that a later `repro sync` knows the destination.
                routes = {home: router.route(home, config) for home, config in configs.items()}
            return routes, True
        except Exception as error:
            tell("failed", None, _reason(error))
        if closed.is_set():
            return routes, False
        closed.wait(RETRY_SECONDS)


def mirror(order: Record, closed: threading.Event, tell: Tell) -> None:
    """Carries out an order. One to follow runs lasts until `closed` is set."""
    out_dir, live, agent_run = Path(order["out_dir"]), order["task"] == "follow", take_agent_run()
    place = agent_run.place if agent_run else {}
    sweep = WandbConfig(**order["config"] | place)
    configs = {Path(path): WandbConfig(**config | place) for path, config in order["runs"]}
    folders = [RunFolder(path) for path in configs]
    began = {folder: folder.log_state(METRICS) for folder in folders}
    force = order.get("force", False)
    client = Client(out_dir, sweep.timeout_seconds, force, on_stop=lambda name: tell("stop", name))
    routes, is_logged_in = _connect(out_dir, {out_dir: sweep} | configs, closed, tell)
    if not is_logged_in:
        for folder in folders:
            if routes and Follower(folder, routes[folder.path], client, live=True).done:
                tell("arrived", folder.path.name)
        return
    tell("ready", sorted({str(routes[path]) for path in configs or routes}))
    if order["task"] == "log in":
        return
    for_agent = replace(client, agent_run=agent_run if order["answers_agent"] else None)
    followers = [
        Follower(folder, routes[folder.path], for_agent if live else client, live, began[folder])
        for folder in folders
    ]
    if live:
        verdicts = LiveVerdicts(out_dir, folders)
        Followers(
            followers, lambda folder: verdicts(folder, waits=not closed.is_set()), tell
        ).follow(closed)
        return
    study = make_study(*read_folder(out_dir))
    tell("progress")
    judged = study.by_folder
    everyone = Followers(followers, lambda folder: judged.get(folder) or folder.result(), tell)
    everyone.follow(closed)
    try:
        if not everyone.is_stuck:
            send_report(for_agent, routes[out_dir], study, order["final_loss"])
            tell("arrived", REPORT)
    except Exception as error:
        tell("failed", REPORT, _reason(error))


def main() -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # Whatever else is printed goes to the log.
    events = os.dup(1)
    os.dup2(2, 1)
    order, closed = json.loads(sys.stdin.readline()), threading.Event()

    def tell(*event: object) -> None:
        with lock, suppress(OSError):  # the command was killed, and the runs should still close
            os.write(events, json.dumps(event).encode() + b"\n")

    def await_end() -> None:
        sys.stdin.read()
        closed.set()

    lock = threading.Lock()
    threading.Thread(target=await_end, daemon=True).start()
    if order["task"] != "follow":
        closed.wait()
    mirror(order, closed, tell)


if __name__ == "__main__":
    main()
