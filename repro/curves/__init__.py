"""Sorts runs into loss-against-LR curves, and compares those. Imports no torch."""
