"""Adapts a user's model, Block or optimiser to the core's interfaces, and checks it."""
