"""Synchronised batch norm."""
