"""The kinds of detector, and their recipes, model files and training."""
