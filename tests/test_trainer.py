"""Real runs of transformers' Trainer."""

import argparse
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import repro
from repro.store.run_folder import METRICS, PROBES

TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()[: 32 * 1000])).view(-1, 32)


def example(index, tokens):
    real = torch.arange(32) < 32 - 3 * (index % 4)
    return {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.where(real, -100)}


DATA = [example(index, tokens) for index, tokens in enumerate(TEXT)]


def train(folder, callbacks, resume=None, **arguments):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2,
    )  # fmt: skip
    defaults = {"per_device_train_batch_size": 4, "logging_steps": 1, "save_strategy": "no"}
    args = TrainingArguments(
        str(folder / "trainer"), use_cpu=True, disable_tqdm=True, **defaults | arguments
    )
    model = LlamaForCausalLM(config)
    trainer = Trainer(model, args, train_dataset=DATA, eval_dataset=DATA[:8], callbacks=callbacks)
    trainer.train(resume)
    return trainer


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
