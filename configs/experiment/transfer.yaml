# @package _global_
# Does the best LR transfer across widths 32, 80 and 192? Every head has 16 dimensions.
defaults:
  - /base/study
  - override /norm: layernorm

train: {steps: 300}

hydra:
  sweeper:
    params:
      model: 25k,0.15m_wide,0.9m_wide
      optim.mup_base_width: null,32
      optim.lr: 6e-4,1.5e-3,4e-3,1e-2,2.5e-2,6e-2,1.5e-1
