"""Compiling so that a test sees what the operators trace to now."""

import torch


def forget_compiled_graphs():
    torch.compiler.reset()
    # This cache knows a graph by the operators that it names, not by what those trace to.
    torch._functorch.config.enable_autograd_cache = False
