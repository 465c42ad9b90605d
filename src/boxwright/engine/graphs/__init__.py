"""CUDA graphs, checked against the eager step."""
