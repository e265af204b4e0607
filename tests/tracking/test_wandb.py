"""The real wandb client against a server on loopback."""

import json
import os
import shutil
import threading
import time
from dataclasses import asdict, replace

import pytest
import wandb
from helpers import TINY, read_strict_json, results, write_run
from wandb_server import WandbServer

from repro.cli.main import run
from repro.config.schema import WandbConfig
from repro.curves.study import load_study
from repro.hashing import digest
from repro.store.records import Facts, Result
from repro.store.run_folder import METRICS, PROBES
from repro.store.wandb_files import Destination
from repro.tracking import client as client_module
from repro.tracking import launch, mirror
from repro.tracking.client import Client, finish_run
from repro.tracking.destination import Router
from repro.tracking.follower import Follower
from repro.tracking.mirror import LiveVerdicts

pytestmark = pytest.mark.slow

ONLINE = WandbConfig("online")
TO = Destination("online", "repro", "sweep", "team")
STEPS = list(range(1, 21))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    server = WandbServer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_BASE_URL", server.url)
        patch.setenv("WANDB_API_KEY", "0" * 40)
        patch.setenv("NETRC", str(tmp_path_factory.mktemp("home") / "netrc"))
        wandb.teardown()
        yield server
        wandb.teardown()
    server.shutdown()


@pytest.fixture
def server(client):
    client.reset()
    return client


@pytest.fixture
def variables(server):
    """Sets wandb's variables, which its client reads only when it starts."""
    with pytest.MonkeyPatch.context() as patch:

        def change(**values):
            for name, value in values.items():
                patch.setenv(name, value) if value else patch.delenv(name)
            wandb.teardown()

        yield change
    wandb.teardown()


def in_this_process(out_dir, runs, config, force=False, task="send", closed=None):
    """Does what the mirror's process would, to save its seconds of imports. Returns its events."""
    order = {
        "task": task, "out_dir": out_dir, "config": asdict(config), "force": force,
        "runs": [(folder.path, asdict(own)) for folder, own in runs],
        "answers_agent": False, "final_loss": None,
    }  # fmt: skip
    if closed is None:
        (closed := threading.Event()).set()
    events = []
    mirror.mirror(order, closed, lambda *event: events.append(event))
    return events


@pytest.fixture
def sync(server, monkeypatch):
    """`repro sync` with the mirror in this process, and no report."""

    def send(*order):
        return all(kind != "failed" for kind, *_ in in_this_process(*order))

    def command(folder, *flags):
        with monkeypatch.context() as patch:
            patch.setattr("repro.cli.sync.send", send)
            patch.setattr("repro.cli.sync.write_report", lambda *_: None)
            patch.setattr(mirror, "send_report", lambda *_: None)
            return run(["sync", str(folder), *flags])

    return command


def steps_of(sent):
    return [row["step"] for row in sent["history"]]


def test_a_rejected_upload_gets_no_receipt_and_sync_retries(server, sync, tmp_path, capsys):
    folder = write_run(tmp_path, "none", 0.01, 4.0)
    server.refuse = lambda path, body: b"wandb-history" in body and "file_stream" in path
    assert sync(tmp_path) != 0
    assert "wandb has" not in capsys.readouterr().out
    assert read_strict_json(folder.path / "wandb.json")["receipt"] is None

    (sent,) = server.runs.values()
    sent["summary"] = {"step": 9, "_step": 8}  # as if it had arrived ahead of its rows
    server.refuse = lambda path, body: False
    assert sync(tmp_path) == 0
    assert (steps_of(sent), sent["summary"]["verdict"], sent["exit_code"]) == (STEPS, "stable", 0)

    server.refuse = lambda path, body: b"upsertBucket" in body
    assert sync(tmp_path) == 0


@pytest.mark.parametrize(
    ("status", "refuse"),
    [
        (403, lambda path, _: path.endswith(".table.json")),
        (400, lambda _, b: b"createArtifact(" in b),
    ],
    ids=["file", "artifact"],
)
def test_the_report_has_not_arrived_if_a_part_of_it_is_rejected(server, tmp_path, status, refuse):
    write_run(tmp_path, "none", 0.01, 4.0)
    report = Client(tmp_path), TO, load_study([tmp_path]), None
    server.refusal, server.refuse = status, refuse
    with pytest.raises(ConnectionError, match=str(status)):
        mirror.send_report(*report)
    server.refuse = lambda path, body: False
    mirror.send_report(*report)
    (sent,) = server.named("summary")
    assert sent["summary"]["runs"]["nrows"] == 1


def test_deleted_runs_and_new_folders_with_old_names_get_new_ids(server, sync, tmp_path):
    write_run(tmp_path, "none", 0.01, 4.0)
    write_run(tmp_path, "other", 0.01, 4.0)
    sync(tmp_path)
    server.delete(*server.named("0000"))
    assert sync(tmp_path, "--force") == 0
    assert [steps_of(sent) for sent in server.runs.values()] == [STEPS, STEPS]

    shutil.rmtree(tmp_path / "runs")
    write_run(tmp_path, "none", 0.01, 3.9)
    sync(tmp_path)
    found = [(steps_of(sent), sent["summary"]["final_loss"]) for sent in server.named("0000")]
    assert (found, server.conflicts) == ([(STEPS, 4.0), (STEPS, 3.9)], 0)


def test_a_verdict_that_a_later_run_changes_is_amended_in_place(server, sync, tmp_path):
    write_run(tmp_path, "none", 0.1, 4.0)
    sync(tmp_path)
    write_run(tmp_path, "none", 0.01, 3.0)
    sync(tmp_path)
    (sent,) = server.named("0000")
    assert (steps_of(sent), sent["summary"]["verdict"], sent["exit_code"]) == (STEPS, "degraded", 0)


def test_a_first_format_receipt_still_means_sent_under_the_old_id(server, sync, tmp_path):
    folder = write_run(tmp_path, "none", 0.1, 4.0)
    (folder.path / "wandb.json").write_text(
        '{"format": 1, "mode": "online", "project": "repro", "entity": null, "group": null, '
        '"timeout_seconds": null}'
    )
    assert (sync(tmp_path), server.runs) == (0, {})
    old_id = digest([tmp_path.name, "0000"])
    server.graphql("upsertBucket", {"name": old_id, "displayName": "0000", "project": "repro"})
    sync(tmp_path, "--force")
    assert (list(server.runs), steps_of(server.runs[old_id])) == ([old_id], STEPS)


def test_a_live_run_sends_alerts_resumes_and_waits_for_its_lower_lr(server, tmp_path):
    low, high = (write_run(tmp_path, "none", lr, None, status="unfinished") for lr in (0.01, 0.1))
    verdicts = LiveVerdicts(tmp_path, [low, high])
    Follower(high, TO, Client(tmp_path), live=True).poll(True, verdicts)
    (sent,) = server.runs.values()
    assert (sent["exit_code"], sent["alerts"]) == (255, [])

    follower = Follower(high, TO, Client(tmp_path), live=True)
    high.append(METRICS, [{"step": step, "loss": 4.0} for step in range(21, 41)])
    follower.poll(False, verdicts)
    high.append(PROBES, [{"step": 40, "qk_gain_max": 2.0}])
    losses = [9.0] * 10 + [4.0] * 150
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 41)]
    rows[0]["exam"] = {"jump": 41, "level": 4, "earlier": 4, "batch": 9, "fp32": 9}
    rows[0]["exam"]["worst"] = ["private text"]
    high.append(METRICS, rows)
    high.write_result(Result(status="finished", final_loss=4.0, steps_done=200))
    follower.poll(False, verdicts)
    assert not follower.done
    low.write_result(Result(status="finished", final_loss=3.0, steps_done=20))
    follower.poll(False, verdicts)
    assert steps_of(sent) == list(range(1, 201))
    assert sent["history"][39]["probe/qk_gain_max"] == 2
    assert (sent["summary"]["verdict"], sent["exit_code"]) == ("degraded", 0)
    assert [alert["title"] for alert in sent["alerts"]] == ["repro: loss_jump"]
    assert "bad_batch" in str(sent["alerts"]) and "private text" not in str(sent)


def test_sync_sends_each_run_where_its_sweep_was_sent(server, sync, variables, tmp_path):
    """The profile's variable was overruled, the first login failed, and the group was swept."""
    variables(WANDB_ENTITY="me", WANDB_PROJECT="from-variable")
    runs = [
        (write_run(tmp_path, n, 0.01, 4.0), replace(ONLINE, entity="lab", group=n)) for n in "ab"
    ]
    server.refusal, server.refuse = 401, lambda path, body: True
    (event,) = in_this_process(tmp_path, runs, runs[0][1], task="follow")
    assert event[:2] == ("failed", None) and "401" in event[2]

    server.reset()
    variables(WANDB_PROJECT=None)
    write_run(tmp_path, "c", 0.01, 4.0)
    assert sync(tmp_path) == 0
    groups = {"0000": "a", "0001": "b", "0002": "a"}
    assert server.places() == {name: f"lab/from-variable/{g}" for name, g in groups.items()}


def test_flags_and_new_variables_move_a_sweep_and_disabled_holds(server, sync, variables, tmp_path):
    folder = write_run(tmp_path, "none", 0.01, 4.0)
    sync(tmp_path, "--group", "g")
    variables(WANDB_PROJECT="p", WANDB_RUN_GROUP="h")
    sync(tmp_path)
    sync(tmp_path, "--project", "q")
    places = ["team/repro/g", "team/p/h", "team/q/h"]
    assert [sent["place"] for sent in server.runs.values()] == places

    variables(WANDB_MODE="disabled")
    assert sync(tmp_path, "--project", "r") == 2
    with launch.mirrored([(folder, replace(ONLINE, project="r"))]):
        pass
    assert [sent["place"] for sent in server.runs.values()] == places


def test_another_server_or_account_is_never_taken_for_the_first(server, sync, variables, tmp_path):
    write_run(tmp_path, "none", 0.01, 4.0)
    sync(tmp_path, "--group", "g")
    server.default_entity = "colleague"
    write_run(tmp_path, "other", 0.01, 4.0)
    sync(tmp_path)
    assert set(server.places().values()) == {"team/repro/g"}

    other = WandbServer()
    variables(WANDB_BASE_URL=other.url)
    assert sync(tmp_path) == 0
    assert [steps_of(sent) for sent in other.runs.values()] == [STEPS, STEPS]
    variables(WANDB_BASE_URL=server.url)
    assert sync(tmp_path) == 0
    assert [steps_of(sent) for sent in server.runs.values()] == [STEPS, STEPS]

    # As if `wandb login --host` had named the other server.
    router = Router(tmp_path)
    router._server = other.url
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="WANDB_BASE_URL"):
        patch.delenv("WANDB_BASE_URL")
        router.route(tmp_path, ONLINE)
    other.shutdown()


def test_a_folder_of_an_earlier_release_goes_where_its_config_says(server, sync, tmp_path):
    folder = write_run(tmp_path, "none", 0.01, 4.0)
    folder.write_config({"wandb": {"mode": "online", "project": "p", "entity": "lab"}})
    assert sync(tmp_path) == 0
    assert server.places() == {"0000": f"lab/p/{tmp_path.name}"}


def test_a_second_format_receipt_still_means_sent(server, sync, tmp_path):
    folder = write_run(tmp_path, "none", 0.01, 4.0)
    sync(tmp_path)
    summary = read_strict_json(folder.path / "wandb.json")["receipt"]["summary"]
    del summary["at_risk"]
    old = {"format": 2, "mode": "online", "project": "repro", "entity": None, "group": None}
    (folder.path / "wandb.json").write_text(json.dumps({**old, "summary": summary}))
    server.reset()
    assert (sync(tmp_path), server.runs) == (0, {})


def test_a_server_that_answers_too_late_gets_one_run_for_a_folder(server, tmp_path, monkeypatch):
    import wandb

    def slow(query, given, answer=server.graphql):
        result = answer(query, given)
        time.sleep(1.5 * ("upsertBucket" in query))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(server, "graphql", slow)
        patch.setenv("WANDB_INIT_TIMEOUT", "1")
        for _ in range(2):
            with pytest.raises(wandb.errors.CommError):
                Client(tmp_path).open(tmp_path, TO, "late", "train", {})
    finish_run(Client(tmp_path).open(tmp_path, TO, "late", "train", {}))
    assert len(server.named("late")) == 1


def test_a_file_that_the_server_will_not_register_has_not_arrived(server, tmp_path):
    server.refusal, server.refuse = 400, lambda path, body: b"createRunFiles" in body
    run = Client(tmp_path, 8).open(tmp_path, TO, "summary", "summary", {})
    (tmp_path / "figure.png").write_bytes(b"png")
    run.save(tmp_path / "figure.png", tmp_path)
    with pytest.raises(ConnectionError, match="CreateRunFiles"):
        finish_run(run)


def test_a_failed_login_is_explained_before_training(server, variables, tmp_path, caplog):
    variables(WANDB_API_KEY=None)
    with launch.mirrored([(write_run(tmp_path, "none", 0.01, 4.0), ONLINE)]):
        assert "No API key" in caplog.text
    assert "1 run(s) did not arrive in wandb: 0000" in caplog.text


def test_under_wandb_agent_each_cell_has_a_run_and_the_trial_has_the_result(
    server, monkeypatch, tmp_path
):
    (tmp_path / "trial.yaml").write_text("wandb_version: 1\noptim.lr:\n  value: 0.01\n")
    agent = {"SWEEP_ID": "s", "SWEEP_PARAM_PATH": tmp_path / "trial.yaml", "PROJECT": "p"}
    for name, value in agent.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.setattr("repro.api.sweeps.publish", lambda *_, **__: None)
    command = ["train", *TINY, "wandb.project=other", "run.workers=1", f"out_dir={tmp_path}/out"]
    monkeypatch.delenv("WANDB_MODE")  # the tests' own `offline` would be obeyed
    monkeypatch.setenv("WANDB_RUN_ID", "of-two")
    assert run([*command, "-m", "seed=0,1"]) == 0
    losses = {name: result["final_loss"] for name, result in results(tmp_path / "out").items()}
    trial = server.runs.pop("of-two")
    assert (trial["sweep"], trial["config"]["optim.lr"]) == ("s", {"value": 0.01})
    assert trial["summary"]["final_loss"] == pytest.approx(sum(losses.values()) / 2)
    assert {s["name"]: s["summary"]["final_loss"] for s in server.runs.values()} == losses
    assert set(server.places().values()) == {"team/p/out"}

    # A lone run is the trial itself, even if it has been trained and sent before.
    monkeypatch.setenv("WANDB_RUN_ID", "of-one")
    assert run([*command, "seed=0"]) == 0
    trial = server.runs["of-one"]
    assert (trial["sweep"], trial["summary"]["final_loss"]) == ("s", losses[trial["name"]])


def test_the_stop_button_of_one_run_stops_nothing(server, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "wandb.sdk.lib.run_stopping.RunStopChecker.__init__.__kwdefaults__", {"poll_interval": 0.1}
    )
    folder, pressed = write_run(tmp_path, "none", 0.01, None, status="unfinished"), []
    server.stopped.add("0000")
    follower = Follower(folder, TO, Client(tmp_path, on_stop=pressed.append), live=True)
    for step in range(21, 600):
        folder.append(METRICS, [{"step": step, "loss": 4.0}])
        follower.poll(bool(pressed))
        if follower.done:
            break
        time.sleep(0.1)
    assert (pressed, steps_of(*server.runs.values())) == (["0000"], list(range(1, step + 1)))


def test_runs_are_sent_side_by_side(server, sync, tmp_path):
    """The server opens none of them until all have asked."""
    together, opened = threading.Barrier(8), []

    def hold(path, body):
        if b"upsertBucket" in body and len(opened) < 8:
            opened.append(body)
            together.wait(15)

    for seed in range(8):
        write_run(tmp_path, "none", 0.01, 4.0, seed=seed)
    server.refuse = hold
    assert (sync(tmp_path), together.broken) == (0, False)
    assert [steps_of(sent) for sent in server.runs.values()] == [STEPS] * 8


def test_a_server_that_takes_no_run_is_not_asked_for_each(server, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "THREADS", 1)
    monkeypatch.setattr(client_module, "OPEN_SECONDS", 0.3)
    runs = [(write_run(tmp_path, "none", 0.01, 4.0, seed=seed), ONLINE) for seed in range(5)]
    server.refusal, server.refuse = 503, lambda path, body: b"upsertBucket" in body
    events = in_this_process(tmp_path, runs, ONLINE)
    assert [event[:2] for event in events if event[0] in ("failed", "arrived")] == [
        ("failed", "0000")
    ]


def test_a_run_that_could_not_be_opened_arrives_once_the_outage_passes(
    server, tmp_path, monkeypatch
):
    monkeypatch.setattr(mirror, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(mirror, "RETRY_SECONDS", 0.05)
    closed, refused = threading.Event(), []

    def refuse_once(path, body):
        if b"upsertBucket" in body:
            closed.set() if refused else refused.append(body)
            return not closed.is_set()

    server.refuse = refuse_once
    runs = [(write_run(tmp_path, "none", 0.01, 4.0), ONLINE)]
    events = in_this_process(tmp_path, runs, ONLINE, task="follow", closed=closed)
    assert [kind for kind, *_ in events if kind != "progress"] == ["ready", "failed", "arrived"]
    assert steps_of(*server.runs.values()) == STEPS


@pytest.mark.skipif(not os.environ.get("REPRO_TEST_WANDB_RUNS"), reason="takes a minute or more")
def test_a_large_sweep_arrives_over_a_slow_connection(server, tmp_path):
    server.delay, count = 0.15, int(os.environ["REPRO_TEST_WANDB_RUNS"])
    runs = [(write_run(tmp_path, "none", 0.01, 4.0, seed=seed), ONLINE) for seed in range(count)]
    with launch.mirrored(runs):
        pass
    assert [(steps_of(s), s["exit_code"]) for s in server.runs.values()] == [(STEPS, 0)] * count


def test_a_stable_run_with_collapsed_heads_arrives_at_risk(server, sync, tmp_path):
    folder = write_run(tmp_path, "none", 0.1, 3.0)
    folder.write_header(replace(folder.header(), facts=Facts(head_dim=4, seq_len=16)))
    signals = {"max_logit": 1e4, "max_logit_capped": 1e4, "entropy": 0.0, "saturated": 1.0}
    folder.append(PROBES, [{"step": 20} | {key: [[value]] for key, value in signals.items()}])
    assert sync(tmp_path) == 0
    (sent,) = server.named("0000")
    assert (sent["summary"]["verdict"], sent["summary"]["at_risk"]) == ("stable", True)
