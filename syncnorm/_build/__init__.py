"""The two-stage build. Only `operators` and `fast_call` import torch: setup.py uses the rest."""

__version__ = "0.1.0"
