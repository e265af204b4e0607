# @package _global_
# muParam holds the best LR still across widths, and does not replace QK-norm.
# Every head has 16 dimensions.
defaults:
  - /base/study

hydra:
  sweeper:
    params:
      model: 25k,0.4m_wide
      optim.mup_base_width: null,32
      norm: none,layernorm
