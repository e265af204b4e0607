"""Finds the attention in anyone's model while it runs, so that it can be probed."""
