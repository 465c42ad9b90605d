"""Sharing a job among processes."""
