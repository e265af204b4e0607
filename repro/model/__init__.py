"""Builds, counts and checks a model: our GPT with its variants, or the user's own."""
