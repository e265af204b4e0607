# What `repro search` uses. See docs/search.md.
_target_: hydra_plugins.repro_stack.SearchSweeper
tolerance: 1.2
margin: null
noise: null
runs: null
params: null
