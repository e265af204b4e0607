# @package _global_
# Independent weight decay gives lower sensitivity than coupled decay.
defaults:
  - /base/study
  - override /model: 0.1m_wide
  - override /norm: layernorm

train: {steps: 2000}

hydra:
  sweeper:
    params:
      optim: adamw,adamw_coupled
      # The paper gives coupled decay the better of two grids: without the last LR, or the first.
      optim.lr: 1e-4,3e-4,1e-3,3e-3,1e-2,3e-2,1e-1,3e-1
