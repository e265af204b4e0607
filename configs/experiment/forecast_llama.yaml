# @package _global_
# Small models of another design, to test the forecast on. Then: repro forecast.
defaults:
  - /base/study
  - override /model: 25k
  - override /arch: llama

hydra:
  sweeper:
    params:
      model.width: 24,32,48,56
      optim.lr: 1e-3,3e-3,1e-2,3e-2,1e-1
      seed: 0,1
