"""Rewriting the methods that call a norm, so that it and its neighbours are one call."""
