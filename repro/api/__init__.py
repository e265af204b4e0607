"""The commands as Python functions. `repro/__init__.py` exports them."""
