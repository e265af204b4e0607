"""Reads files as people save them, and writes files that a crash cannot damage."""
