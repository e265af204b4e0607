# @package _global_
# Depth raises sensitivity faster than width. Every head has 16 dimensions.
defaults:
  - /base/study
  - override /norm: layernorm

train: {steps: 2000}

hydra:
  sweeper:
    params:
      model: 25k,0.1m_wide,0.1m_deep
