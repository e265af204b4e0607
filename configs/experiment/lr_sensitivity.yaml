# @package _global_
# QK-norm against none, at three sizes.
defaults:
  - /base/study

train: {steps: 4000, precision: bf16}

hydra:
  sweeper:
    params:
      model: 25k,0.1m,0.8m
      norm: none,layernorm
