# @package _global_
# A longer warm-up lowers sensitivity.
defaults:
  - /base/study
  - override /model: 0.1m_wide
  - override /norm: layernorm

train: {steps: 2000}

hydra:
  sweeper:
    params:
      optim.warmup: 0.05,0.25
