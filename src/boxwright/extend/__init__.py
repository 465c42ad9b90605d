"""The names that another package builds on, wherever they are defined."""
