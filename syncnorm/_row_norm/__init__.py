"""LayerNorm and RMSNorm, which normalise each row by its own statistics."""
