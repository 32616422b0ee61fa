"""The two-stage build. Only `operators` and `direct_call` import torch: setup.py uses the rest."""
