# @package _global_
# Logits grow through the norms of q and k, not their alignment.
defaults:
  - /base/study
  - override /model: 0.8m

train: {steps: 4000, precision: bf16}

hydra:
  sweeper:
    params:
      optim.lr: 1e-1
