"""Augmentation of scenes, objects and images."""
