"""Augmentation of scenes and images, and GT sampling."""
