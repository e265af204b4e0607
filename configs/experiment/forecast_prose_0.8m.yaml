# @package _global_
# The size that forecast_prose is asked about, over ten times its largest.
defaults:
  - /base/study
  - override /model: 0.8m
  - override /data: files

data: {path: /usr/share/dictd/gcide.dict.dz, encoding: latin-1}

hydra:
  sweeper:
    params:
      optim.lr: 1e-3,3e-3,1e-2,3e-2
      seed: 0
