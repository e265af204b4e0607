# Defaults live in repro/config/schema.py. `repro train --cfg job` prints them.
defaults:
  - schema
  - _self_
  - norm: none
  - model: null
  - arch: wortsman
  - data: stdlib
  - optim: adamw
  - experiment: null
  - override hydra/launcher: stack
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  job:
    name: repro
    chdir: false
  run:
    dir: .
  sweep:
    dir: ${out_dir}/hydra
    subdir: .
  help:
    template: $CONFIG
