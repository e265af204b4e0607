"""Predicts the best and the largest usable LR of a larger model. Imports no torch."""
