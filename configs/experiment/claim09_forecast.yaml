# @package _global_
# Small models' early max logit predicts which larger model diverges. The largest size is held out.
defaults:
  - /base/study

hydra:
  sweeper:
    params:
      model: 25k,0.1m,0.3m,0.8m,2.4m
      seed: 3,4,5
