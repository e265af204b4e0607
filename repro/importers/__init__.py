"""Reads other people's tables of results and training logs. Imports no torch."""
