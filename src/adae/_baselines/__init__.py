"""The linear baselines. Each takes a dense matrix, with NaN for missing, and returns float32 without NaN."""
