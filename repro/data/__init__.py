"""Turns text into a memory-mapped token cache, and that into batches."""
