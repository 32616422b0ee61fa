"""The two-stage build. Nothing here but `operators` imports torch, so setup.py can use the rest."""
