"""Replaying a model's training calls as CUDA graphs."""

from .call import graphed as graphed
