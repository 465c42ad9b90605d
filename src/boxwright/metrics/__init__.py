"""Scores that any layout can use, without PyTorch."""
