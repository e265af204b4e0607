# @package _global_
# What fails after QK-norm, at three sizes. Add `norm=rmsnorm arch.norm_place=both` for the cure.
#
# The test, fixed before training. A curve's gap is its loss at LR 0.3 above that at its best LR.
# The cure holds if, at every size and with a 95% interval over paired seeds wholly on that side,
# it closes over half of QK-norm's gap, lowers the loss at LR 0.3, and lowers LR sensitivity.
defaults:
  - override /arch: llama

out_dir: outputs/residual_growth
train: {steps: 400, batch_size: 8, seq_len: 32, eval_tokens: 16384, precision: fp32}
run: {compile: false}

hydra:
  sweeper:
    params:
      model: 25k,0.1m,0.3m
      norm: none,rmsnorm
      optim.lr: 1e-3,3e-3,1e-2,3e-2,1e-1,3e-1
      seed: 10,11,12
