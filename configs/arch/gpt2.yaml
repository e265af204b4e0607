# @package _global_
arch: {norm_eps: 1e-5, mlp: gelu_tanh, bias: true, positions: learned}
model: {tie_embeddings: true}
