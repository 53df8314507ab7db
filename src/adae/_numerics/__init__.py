"""Linear algebra, regression and matching on plain arrays."""
