"""Real runs of transformers' Trainer."""

import argparse
import copy
import io
import json
import math
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint
from transformers import Trainer, TrainingArguments

import repro
from repro.curves.study import load_study
from repro.store.run_folder import METRICS, PROBES, find_runs

pytestmark = pytest.mark.slow

TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()[: 32 * 1000])).view(-1, 32)


def example(index, tokens):
    real = torch.arange(32) < 32 - 3 * (index % 4)
    return {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.where(real, -100)}


DATA = [example(index, tokens) for index, tokens in enumerate(TEXT)]


def tiny(family="llama", **changes):
    torch.manual_seed(0)
    shape = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64}
    shape |= {"num_hidden_layers": 2, "num_attention_heads": 2, **changes}
    if family == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(**shape, **no_dropout))


def train(folder, callbacks, resume=None, model=None, kind=Trainer, given=None, **arguments):
    defaults = {"per_device_train_batch_size": 4, "logging_steps": 1, "save_strategy": "no"}
    args = TrainingArguments(
        str(folder / "trainer"), use_cpu=True, disable_tqdm=True, **defaults | arguments
    )
    given = {"train_dataset": DATA, "eval_dataset": DATA[:8], **(given or {})}
    trainer = kind(model or tiny(), args, callbacks=callbacks, **given)
    trainer.train(resume)
    return trainer


def record(folder, *callbacks, **arguments):
    callback = repro.TrainerCallback(folder, norm="none")
    train(folder, [callback, *callbacks], **arguments)
    return callback.recorder


def losses_in(recorder):
    return [row["loss"] for row in recorder.folder.read(METRICS)]


class After(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            self.action(model)


def crash(model):
    raise KeyError


def logged(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line]


def test_a_tiny_llama_at_too_high_an_lr_is_warned_of_before_it_ends(tmp_path):
    callback = repro.TrainerCallback(tmp_path, norm="none")
    with pytest.warns(UserWarning, match="attention_logit_growth"):
        train(tmp_path, [callback], learning_rate=0.3, max_steps=60, logging_steps=500)
    alert = next(alert for alert in callback.recorder.alerts if alert.kind == "sign")
    assert (alert.cause, alert.step < 30) == ("attention_logit_growth", True)
    assert callback.recorder.folder.result().cause == "attention_logit_growth"


@pytest.mark.filterwarnings("error:repro")
def test_a_healthy_run_is_unchanged_and_has_the_trainers_own_losses(tmp_path):
    arguments = {"learning_rate": 3e-3, "max_steps": 12, "gradient_accumulation_steps": 2}
    arguments |= {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 12}
    arguments |= {"gradient_checkpointing": True}
    callback = repro.TrainerCallback(tmp_path, norm="none", probe_every=6)
    watched, plain = (train(tmp_path, callbacks, **arguments) for callbacks in ([callback], []))
    assert all(map(torch.equal, watched.model.parameters(), plain.model.parameters()))
    assert not watched.model._forward_pre_hooks

    folder, result = callback.recorder.folder, callback.recorder.result
    losses = [row["loss"] for row in folder.read(METRICS)]
    assert losses == pytest.approx(logged(plain, "loss"), abs=1e-4)
    assert [result["init_loss"], result["final_loss"]] == logged(plain, "eval_loss")
    assert (result["verdict"], result["cause"], callback.recorder.alerts) == ("stable", "", [])
    probes = folder.read(PROBES)
    assert [(probe["step"], len(probe["entropy"])) for probe in probes] == [(1, 2), (6, 2), (12, 2)]
    assert "model.layers.1.self_attn.q_proj.weight" in probes[-1]["relative_step"]
    assert "log_z" in probes[-1]


def test_a_resumed_trainer_continues_the_log_even_where_it_computes_the_loss_itself(tmp_path):
    callback = repro.TrainerCallback(tmp_path, norm="none")
    arguments = {"label_smoothing_factor": 0.1, "save_strategy": "steps", "save_steps": 4}
    train(tmp_path, [callback], max_steps=4, **arguments)
    trainer = train(tmp_path, [callback], resume=True, max_steps=6, **arguments)
    rows = callback.recorder.folder.read(METRICS)
    assert [row["loss"] for row in rows] == pytest.approx(logged(trainer, "loss"))
    assert callback.recorder.result["steps_done"] == len(rows) == 6
    # The shorter run stays as it ended.
    assert sorted(run.result().steps_done for run in find_runs(tmp_path)) == [4, 6]


def summed(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].mT
    return F.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch


def averaged(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:])


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class OwnStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


# With as many targets in each row, a mean over micro-batches is the batch's mean.
EVEN = {"train_dataset": [{"input_ids": row, "labels": row} for row in TEXT[:20]]}
LOSSES = {
    "bert": {"given": EVEN},
    "smoothed": {"label_smoothing_factor": 0.1},
    "summed": {"given": {"compute_loss_func": summed}},
    "averaged": {"given": EVEN | {"compute_loss_func": averaged}},
    "own_loss": {"given": EVEN, "kind": OwnLoss},
    "own_step": {"given": EVEN, "kind": OwnStep},
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_under_accumulation_is_what_the_trainer_logs_for_the_whole_batch(tmp_path, name):
    # The third step of an epoch of EVEN has half as many micro-batches.
    arguments = {"max_steps": 4, "learning_rate": 1e-6, **LOSSES[name]}
    whole, parts = (tiny("bert" if name == "bert" else "llama") for _ in range(2))
    plain = train(tmp_path, [], model=whole, per_device_train_batch_size=8, **arguments)
    arguments |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    recorder = record(tmp_path, model=parts, logging_steps=500, **arguments)
    assert losses_in(recorder) == pytest.approx(logged(plain, "loss"), abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize("name", ["smoothed", "summed"])
def test_a_nan_that_the_trainer_logs_as_zero_is_a_divergence(tmp_path, name):
    poison = After(3, lambda model: model.lm_head.weight.data.fill_(math.nan))
    result = record(tmp_path, poison, max_steps=8, **LOSSES[name]).result
    assert (result["verdict"], result["verdict_step"]) == ("diverged", 4)


SPOILT = [example(0, 255 - row if 480 <= at < 512 else row) for at, row in enumerate(TEXT)]
BAD_BATCHES = {"max_steps": 70, "learning_rate": 1e-2, "train_sampling_strategy": "sequential"}
BAD_BATCHES |= {"given": {"train_dataset": SPOILT}, "logging_steps": 500}


@pytest.mark.filterwarnings("ignore:.*the loss jumped")
def test_bad_batches_are_examined_and_training_keeps_every_bit(tmp_path):
    arguments = BAD_BATCHES | {"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1}
    examined, plain = (tiny(attention_dropout=0.1) for _ in range(2))
    result = record(tmp_path, model=examined, **arguments).result
    assert (result["cause"], result["evidence"][0]["step"]) == ("bad_batch", 61)
    train(tmp_path, [], model=plain, **arguments)
    torch.testing.assert_close(examined.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*the loss jumped")
def test_a_loss_that_divides_by_the_batchs_count_is_examined_too(tmp_path):
    given = BAD_BATCHES["given"] | {"compute_loss_func": summed}
    arguments = BAD_BATCHES | {"gradient_accumulation_steps": 2, "given": given}
    assert record(tmp_path, **arguments).result["cause"] == "bad_batch"


def on_two_ranks(folder):
    """Trains with the same batches as one process does in the test below."""
    warnings.simplefilter("ignore")
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    arguments |= {"ddp_backend": "gloo", **ACROSS_RANKS}
    record(folder / "llama", **arguments)
    record(folder / "bert", model=tiny("bert"), given=EVEN, **arguments)
    record(folder / "spoilt", ddp_backend="gloo", **BAD_BATCHES)
    alone = [repro.TrainerCallback(folder / "alone", norm="none")]
    train(folder, alone if os.environ["RANK"] == "0" else [], **arguments)
    torch.distributed.destroy_process_group()


ACROSS_RANKS = {"max_steps": 3, "logging_steps": 3, "eval_strategy": "steps", "eval_on_start": True}
ACROSS_RANKS |= {"per_device_eval_batch_size": 4}


def test_two_ranks_record_the_losses_of_one_process_and_a_lone_callback_does_not_hang(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    env |= {"LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, tmp_path]
    jobs = [subprocess.Popen(command, env=env | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        assert [job.wait(300) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
    for family, given in (("llama", None), ("bert", EVEN)):
        arguments = ACROSS_RANKS | {"logging_steps": 1}
        plain = train(tmp_path, [], model=tiny(family), given=given, **arguments)
        (run,) = find_runs(tmp_path / family)
        recorded = [row["loss"] for row in run.read(METRICS)]
        assert recorded == pytest.approx(logged(plain, "loss"), abs=1e-3)
        first, *_, last = logged(plain, "eval_loss")
        result = run.result()
        assert [result.init_loss, result.final_loss] == pytest.approx([first, last], abs=1e-3)
    assert find_runs(tmp_path / "alone") == []
    assert find_runs(tmp_path / "spoilt")[0].result().cause == "bad_batch"


def test_the_lr_is_that_of_the_users_own_optimiser(tmp_path):
    for lr in (1e-3, 1e-2):
        model = tiny()
        groups = [{"params": model.lm_head.parameters(), "lr": 10 * lr}]
        optimizer = torch.optim.AdamW([*groups, {"params": model.model.parameters()}], lr)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 2)
        record(tmp_path, model=model, max_steps=2, given={"optimizers": (optimizer, schedule)})
    assert [curve.lrs for curve in load_study([tmp_path]).curves] == [[1e-3, 1e-2]]


def test_the_trainers_arguments_sort_runs_into_panels_and_curves(tmp_path):
    class NoLastEvaluation(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_evaluate = False

    evaluated = {"eval_strategy": "steps", "eval_steps": 2}
    short = [{"input_ids": row[:16], "labels": row[:16]} for row in TEXT]
    same_curve = [{}, {"learning_rate": 1e-4}, {"seed": 1, "data_seed": 1, "logging_steps": 2}]
    same_panel = [{"weight_decay": 0.1}, {"warmup_steps": 1}, {"optim": "sgd"}]
    same_panel += [{"model": tiny(attention_dropout=0.1)}]
    apart = [{"max_steps": 3}, {"gradient_accumulation_steps": 2}, {"label_smoothing_factor": 0.1}]
    apart += [{"model": tiny(num_attention_heads=4)}, {"model": tiny(intermediate_size=32)}]
    apart += [{"given": {"train_dataset": short}}, evaluated]
    with warnings.catch_warnings(action="ignore"):
        for changes in same_curve + same_panel + apart:
            record(tmp_path, **{"max_steps": 2} | changes)
        record(tmp_path, NoLastEvaluation(), max_steps=2, learning_rate=1e-4, **evaluated)
    panels = load_study([tmp_path]).panels
    runs = sorted(sorted(len(curve.runs) for curve in panel.curves) for panel in panels)
    assert runs == [[1]] * (len(apart) + 1) + [[1] * len(same_panel) + [len(same_curve)]]


@pytest.mark.filterwarnings("ignore:repro.Recorder")
@pytest.mark.parametrize("schedule", ["linear", "one_cycle", "of_0.2.0"])
def test_a_run_that_crashed_resumes_in_its_own_folder(tmp_path, schedule):
    def arguments():
        model, given = tiny(), {}
        if schedule == "one_cycle":  # it changes the optimiser's LR and betas
            optimizer = torch.optim.AdamW(model.parameters())
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=6)
            given = {"optimizers": (optimizer, cycle)}
        return {"model": model, "given": given, "max_steps": 6, "save_strategy": "steps"}

    out_dir, whole = tmp_path / "crashed", record(tmp_path / "whole", **arguments())
    callbacks = [] if schedule == "of_0.2.0" else [repro.TrainerCallback(out_dir, norm="none")]
    with pytest.raises(KeyError):
        train(out_dir, [*callbacks, After(3, crash)], save_steps=2, **arguments())
    if not callbacks:  # that release gave its Recorder nothing else to name the folder by
        with repro.Recorder(out_dir, norm="none", lr=5e-5, seed=42) as old:
            for step, loss in enumerate(losses_in(whole)[:3], 1):
                old.step(step, loss)
    (folder,) = find_runs(out_dir)
    with pytest.raises(KeyError):
        record(out_dir, After(5, crash), resume=True, save_steps=2, **arguments())
    resumed = record(out_dir, resume=True, **arguments())
    assert find_runs(out_dir) == [folder]
    assert losses_in(resumed) == pytest.approx(losses_in(whole))
    assert resumed.result["final_loss"] == pytest.approx(whole.result["final_loss"])
    state = json.loads((out_dir / "trainer/checkpoint-4/trainer_state.json").read_text())
    assert state["stateful_callbacks"]["repro"] == {"format": 1, "run": folder.path.name}


def test_the_model_can_be_copied_and_pickled_even_inside_a_probed_step(tmp_path):
    copies = []

    class Copying(Trainer):
        def compute_loss(self, model, *args, **kwargs):
            copies.append(copy.deepcopy(model))
            torch.save(model, io.BytesIO())
            return super().compute_loss(model, *args, **kwargs)

    recorder = record(tmp_path, kind=Copying, max_steps=2)
    assert [(c._forward_hooks, c._forward_pre_hooks) for c in copies] == [({}, {})] * 2
    assert "log_z" in recorder.folder.read(PROBES)[0]


def test_a_checkpointed_compiled_block_trains_as_it_does_unwatched(tmp_path):
    class Checkpointed(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = torch.compile(block, backend="aot_eager")

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False)

    def model():
        made = tiny(num_hidden_layers=1)
        made.model.layers[0].mlp = Checkpointed(made.model.layers[0].mlp)
        return made

    callback = repro.TrainerCallback(tmp_path, norm="none", probe_every=3)
    train(tmp_path, [callback], model=model(), max_steps=3)
    plain = train(tmp_path, [], model=model(), max_steps=3)
    assert losses_in(callback.recorder) == pytest.approx(logged(plain, "loss"), abs=1e-4)


def test_a_crash_in_a_step_is_recorded_and_leaves_nothing_behind(tmp_path):
    trainers = []

    class Crashing(Trainer):
        def compute_loss(self, *args, **kwargs):
            trainers.append(self)
            return super().compute_loss(*args, **kwargs) if len(trainers) < 2 else crash(self)

    with pytest.raises(KeyError):
        record(tmp_path, kind=Crashing, max_steps=3)
    assert [run.result().status for run in find_runs(tmp_path)] == ["failed"]
    assert "training_step" not in vars(trainers[0])
    assert not torch.overrides.has_torch_function((TEXT,))


if __name__ == "__main__":
    on_two_ranks(Path(sys.argv[1]))
