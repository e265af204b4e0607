"""The real wandb client against a server on loopback."""

import io
import shutil
import sys

import pytest
from helpers import write_run
from wandb_server import WandbServer

from repro.cli.main import run
from repro.config.identity import digest
from repro.config.schema import WandbConfig
from repro.store.records import Result
from repro.store.run_folder import METRICS, PROBES
from repro.tracking import launch, mirror
from repro.tracking.follower import Follower
from repro.tracking.mirror import LiveVerdicts

ONLINE = WandbConfig("online")
STEPS = list(range(1, 21))


@pytest.fixture(scope="module")
def client():
    import wandb

    server = WandbServer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_BASE_URL", server.url)
        patch.setenv("WANDB_API_KEY", "0" * 40)
        wandb.teardown()
        yield server
        wandb.teardown()
    server.shutdown()


@pytest.fixture
def server(client):
    client.runs.clear()
    client.refuse = lambda path, body: False
    return client


@pytest.fixture
def sync(server, monkeypatch):
    """`repro sync` with the mirror in this process, and no figures, to save seconds."""

    def command(folder, *flags):
        with monkeypatch.context() as patch:
            patch.setattr(launch, "MIRROR_COMMAND", ["sh", "-c", f"cat > '{folder}/order'"])
            patch.setattr(launch._Mirror, "close", close)
            patch.setattr("repro.cli.sync.write_report", lambda *_: None)
            patch.setattr(mirror, "send_report", lambda *_: None)
            return run(["sync", str(folder), *flags])

    def close(self, timeout):
        self.process.communicate()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdin", io.StringIO((self.out_dir / "order").read_text()))
            return mirror.main() == 0

    return command


def steps_of(sent):
    return [row["step"] for row in sent["history"]]


def test_a_rejected_upload_gets_no_receipt_and_sync_retries(server, sync, tmp_path, capsys):
    folder = write_run(tmp_path, "none", 0.01, 4.0)
    server.refuse = lambda path, body: b"wandb-history" in body and "file_stream" in path
    assert sync(tmp_path) != 0
    assert "wandb has" not in capsys.readouterr().out
    assert not (folder.path / "wandb.json").exists()

    (sent,) = server.runs.values()
    sent["summary"] = {"step": 9, "_step": 8}  # as if it had arrived ahead of its rows
    server.refuse = lambda path, body: False
    assert sync(tmp_path) == 0
    assert (steps_of(sent), sent["summary"]["verdict"], sent["exit_code"]) == (STEPS, "stable", 0)

    server.refuse = lambda path, body: True
    assert sync(tmp_path) == 0


def test_the_report_has_not_arrived_if_a_file_of_it_is_rejected(server, tmp_path):
    write_run(tmp_path, "none", 0.01, 4.0)
    server.refuse = lambda path, body: path.endswith(".table.json")
    with pytest.raises(ConnectionError, match="403"):
        mirror.send_report(tmp_path, ONLINE)
    server.refuse = lambda path, body: False
    mirror.send_report(tmp_path, ONLINE)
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
    server.graphql("upsertBucket", {"name": old_id, "displayName": "0000"})
    sync(tmp_path, "--force")
    assert (list(server.runs), steps_of(server.runs[old_id])) == ([old_id], STEPS)


def test_a_live_run_sends_alerts_resumes_and_waits_for_its_lower_lr(server, tmp_path):
    low, high = (write_run(tmp_path, "none", lr, None, status="unfinished") for lr in (0.01, 0.1))
    verdicts = LiveVerdicts(tmp_path, [low, high])
    Follower(high, ONLINE, live=True).poll(True, verdicts)
    (sent,) = server.runs.values()
    assert (sent["exit_code"], sent["alerts"]) == (255, [])

    follower = Follower(high, ONLINE, live=True)
    high.append(METRICS, [{"step": step, "loss": 4.0} for step in range(21, 41)])
    follower.poll(False, verdicts)
    high.append(PROBES, [{"step": 40, "qk_gain_max": 2.0}])
    losses = [9.0] * 10 + [4.0] * 150
    high.append(METRICS, [{"step": step, "loss": loss} for step, loss in enumerate(losses, 41)])
    high.write_result(Result(status="finished", final_loss=4.0, steps_done=200))
    follower.poll(False, verdicts)
    assert not follower.done
    low.write_result(Result(status="finished", final_loss=3.0, steps_done=20))
    follower.poll(False, verdicts)
    assert steps_of(sent) == list(range(1, 201))
    assert sent["history"][39]["probe/qk_gain_max"] == 2
    assert (sent["summary"]["verdict"], sent["exit_code"]) == ("degraded", 0)
    assert [alert["title"] for alert in sent["alerts"]] == ["repro: loss_jump"]
