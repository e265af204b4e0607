"""Tests remedies for a failed run by training it again. docs/cures.md has the rules."""
