# @package _global_
# Per-head QK-norm is better than one LayerNorm over all heads.
defaults:
  - /base/study
  - override /model: 0.1m_wide

train: {steps: 2000}

hydra:
  sweeper:
    params:
      norm: layernorm,layernorm_full
