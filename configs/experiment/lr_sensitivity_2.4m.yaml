# @package _global_
# The paper's smallest size.
defaults:
  - /base/study
  - override /model: 2.4m

train: {steps: 4000, precision: bf16}

hydra:
  sweeper:
    params:
      norm: none,layernorm
      seed: 0
