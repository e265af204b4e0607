# @package _global_
# Without z-loss and decay, output logits drift late in training.
defaults:
  - /base/study
  - override /model: 25k
  - override /norm: layernorm

data: {tokenizer: bpe, vocab_size: 4096}
optim: {weight_decay: 0}
train: {steps: 30000, batch_size: 4, seq_len: 32}

hydra:
  sweeper:
    params:
      loss.z_loss: 0,1e-4
      optim.lr: 1e-1
      seed: 4,5,6
