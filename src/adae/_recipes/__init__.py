"""A recipe fits the stages of a model in order."""
