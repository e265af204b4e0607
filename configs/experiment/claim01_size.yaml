# @package _global_
# Without QK-norm the LR that fails falls with size, and QK-norm lowers sensitivity.
defaults:
  - /base/study

train: {steps: 4000, precision: bf16}

hydra:
  sweeper:
    params:
      model: 25k,0.1m,0.8m
      norm: none,layernorm
