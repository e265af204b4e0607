"""Turns what earlier releases stored into today's records. No other code knows of them."""
