"""Following norms' outputs through a model's source. `layouts/` and `rounding/` build on it."""
