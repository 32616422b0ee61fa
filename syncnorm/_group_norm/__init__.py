"""GroupNorm and InstanceNorm, which normalise groups of one sample's channels."""
