"""New rows in a fitted space: unseen levels, novelty and labels."""
