"""Predicts the best and the largest usable LR of a run that was not trained. Imports no torch."""
