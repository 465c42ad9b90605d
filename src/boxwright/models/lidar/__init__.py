"""Bird's-eye encoders, which turn points into a map."""
