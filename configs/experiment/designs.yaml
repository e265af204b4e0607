# @package _global_
# Does a Llama-like or an OLMo 2-like block need QK-norm?
defaults:
  - /base/study
  - override /model: 0.1m

hydra:
  sweeper:
    params:
      arch: llama,olmo2
      norm: none,rmsnorm
