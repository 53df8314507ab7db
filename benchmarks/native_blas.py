"""Timing scripts import this before NumPy. These variables can slow its matrix products fourfold."""

import os

for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)
