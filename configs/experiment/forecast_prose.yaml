# @package _global_
# Small models on English, to test the forecast on. Debian's dict-gcide installs the text.
defaults:
  - /base/study
  - override /model: 25k
  - override /data: files

data: {path: /usr/share/dictd/gcide.dict.dz, encoding: latin-1}

hydra:
  sweeper:
    params:
      model.width: 24,32,48,56
      optim.lr: 1e-3,3e-3,1e-2,3e-2,1e-1
      seed: 0,1
