# @package _global_
# A tiny Llama-style model, with and without QK-norm. docs/tutorial.md walks through it.
defaults:
  - override /arch: llama
  - override /model: 0.1m

out_dir: outputs/tutorial
train: {steps: 250, batch_size: 8, seq_len: 32, eval_tokens: 8192, precision: fp32}
run: {compile: false}

hydra:
  sweeper:
    params:
      norm: none,rmsnorm
      optim.lr: 1e-3,3e-3,1e-2,3e-2,1e-1,3e-1
      seed: 0,1,2
