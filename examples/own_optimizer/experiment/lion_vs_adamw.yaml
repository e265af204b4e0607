# @package _global_
defaults:
  - override /model: 25k

out_dir: outputs/lion_vs_adamw
train: {steps: 150, batch_size: 8, seq_len: 32, eval_tokens: 4096}
run: {compile: false}

hydra:
  sweeper:
    params:
      optim.name: adamw,lion.Lion
      optim.lr: 1e-3,1e-2,1e-1
