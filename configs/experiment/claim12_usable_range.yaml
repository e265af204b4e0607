# @package _global_
# QK-norm widens the usable LR range about tenfold, and does not move the optimum.
defaults:
  - /base/study
  - override /model: 0.8m

train: {steps: 4000, precision: bf16}

hydra:
  sweeper:
    params:
      norm: none,layernorm
