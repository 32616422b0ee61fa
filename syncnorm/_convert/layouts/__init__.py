"""Whether a converted GroupNorm or InstanceNorm may keep a layout that torch's layer gives up."""
