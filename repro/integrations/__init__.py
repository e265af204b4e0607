"""The Python API for models and training loops that are not ours."""
