"""Recipes, training, prediction and model files. `recipe` can be imported without PyTorch."""
