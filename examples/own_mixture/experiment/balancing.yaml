# @package _global_
defaults:
  - override /model: 25k
  - override /arch: custom

out_dir: outputs/balancing
arch: {factory: mixture.build}
train: {steps: 100, batch_size: 8, seq_len: 32, eval_tokens: 4096}

hydra:
  sweeper:
    params:
      arch.balancing: 0,0.1
      optim.lr: 1e-2,3e-2
