# @package _global_
# The size that forecast_llama is asked about, over ten times its largest.
defaults:
  - /base/study
  - override /model: 0.8m
  - override /arch: llama

hydra:
  sweeper:
    params:
      optim.lr: 1e-3,3e-3,1e-2,3e-2
      seed: 0
