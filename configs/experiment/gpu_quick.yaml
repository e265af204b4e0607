# @package _global_
# The main comparison at two sizes, for one GPU. Needs no network.
defaults:
  - override /data: packages

out_dir: outputs/gpu_quick
train: {steps: 4000, batch_size: 32, seq_len: 128, eval_tokens: 262144}
# One stack for each size and variant, so four programs to compile.
run: {stack_size: 7}

hydra:
  sweeper:
    params:
      model: 2.4m,19m
      norm: none,layernorm
      optim.lr: 3e-4,1e-3,3e-3,1e-2,3e-2,1e-1,3e-1
