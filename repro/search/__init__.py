"""Finds the best and the largest usable LR by training, with no grid. See docs/search.md."""
