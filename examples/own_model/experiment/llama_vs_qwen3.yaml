# @package _global_
defaults:
  - override /model: 25k
  - override /arch: custom

out_dir: outputs/llama_vs_qwen3
arch: {factory: hf_models.build}
train: {steps: 150, batch_size: 8, seq_len: 32, eval_tokens: 4096}

hydra:
  sweeper:
    params:
      arch.family: llama,qwen3
      optim.lr: 1e-2,1e-1,3e-1
