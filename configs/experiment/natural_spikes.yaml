# @package _global_
# Optimiser spikes that arise by themselves, once a model has memorised a few pages.
defaults:
  - /base/study
  - override /model: 25k
  - override /norm: layernorm

data: {max_tokens: 1000, val_fraction: 0.2}
train: {steps: 2500, seq_len: 32}
optim: {min_lr: 1e-2, beta2: 0.999, clip: null, weight_decay: 0}
loss: {z_loss: 0}

hydra:
  sweeper:
    params:
      optim.lr: 1e-2
      seed: 30,31,32,33,34
