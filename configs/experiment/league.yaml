# @package _global_
# Every variant at one size.
defaults:
  - /base/study
  - override /model: 0.1m

train: {steps: 4000, precision: bf16}

hydra:
  sweeper:
    params:
      norm: none,layernorm,rmsnorm,l2,softcap,rmsnorm_full,qk_clip,sigma_reparam,qkv_norm,layernorm_softcap
