norm:
  name: none
  _target_: repro.model.variants.Variant
model:
  width: 4
  depth: 1
  heads: 1
  norm_after_rope: false
  gate: false
  kv_heads: null
  tie_embeddings: false
data:
  source: files
  path: text.txt
  subset: null
  split: train
  revision: null
  column: text
  encoding: null
  tokenizer: bytes
  vocab_size: null
  max_tokens: null
  val_fraction: 0.05
  held_out: true
  json_key: null
  quoted: null
  token_dtype: null
  val_path: null
optim:
  name: adamw
  lr: 1.0
  min_lr: 1.0e-05
  warmup: 0.05
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  clip: 1.0
  weight_decay: 0.0001
  decay: independent
  muon_momentum: 0.95
  mup_base_width: null
  schedule: cosine
  cooldown: 0.2
  embedding_lr_factor: 1.0
  head_lr_factor: 1.0
  skip_steps: false
  zclip: false
  update_clip: false
  qk_lr_factor: 1.0
  vo_lr_factor: 1.0
  mlp_lr_factor: 1.0
  gain_lr_factor: 1.0
  warmup_steps: null
  arguments: {}
loss:
  z_loss: 0.0001
  mu_loss: 0.0
  output_cap: null
  center: false
  router_z: 0.0
train:
  steps: 20
  batch_size: 4
  seq_len: 8
  accumulation: 1
  precision: fp32
  eval_tokens: 64
  early_stop: false
  eval_every: null
  skip_batches: 0
probe:
  enabled: false
  every: null
  sequences: 4
  each_step: auto
plant:
  logit_push: 0.0
  grad_spike: 1.0
  grad_spike_at: 0.5
  grad_spike_steps: 10
run:
  device: cpu
  compile: false
  stack_size: null
  workers: 1
  checkpoint_seconds: 60.0
  keep_weights: false
  keep_checkpoints: false
  cache_dir: cache
  stack_file: null
  in_search: true
  attention: auto
  keep_snapshot: true
  snapshot_steps: []
  cuda_graph: true
wandb:
  mode: disabled
  project: null
  entity: null
  group: null
  timeout_seconds: 120.0
seed: 0
out_dir: searched
arch:
  name: wortsman
  norm: layernorm
  norm_place: pre
  norm_eps: 1.0e-06
  mlp: gelu
  mlp_ratio: null
  bias: false
  positions: rope
  block: null
  factory: null
  arguments: {}
