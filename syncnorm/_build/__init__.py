"""The two-stage build. Only `operators` imports torch: setup.py uses the rest."""

__version__ = "0.1.0"
