# @package _global_
# What QK-norm does, in a few minutes on two cores.
defaults:
  - override /model: 0.1m

out_dir: outputs/quick

hydra:
  sweeper:
    params:
      norm: none,layernorm,rmsnorm,l2
      optim.lr: 3e-4,1e-3,3e-3,1e-2,3e-2,1e-1,3e-1
