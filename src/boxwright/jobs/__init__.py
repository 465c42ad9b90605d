"""Whole jobs, from paths to results, for the commands and for Python alike."""
