"""Fitting methods to some rows, and scoring them on the others."""
