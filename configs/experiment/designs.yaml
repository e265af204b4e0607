# @package _global_
# Does a Llama-like or an OLMo 2-like block need QK-norm?
defaults:
  - /base/study
  - override /model: 0.1m

train: {steps: 4000, precision: bf16}

hydra:
  sweeper:
    params:
      arch: llama,olmo2
      norm: none,rmsnorm
