"""Swapping a model's norms for ours, and back."""

from .model import convert, revert
from .registry import register
from .reporting import report

__all__ = ["convert", "register", "report", "revert"]
