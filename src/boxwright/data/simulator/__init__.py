"""A ray-cast street, for trying the toolkit and testing it with no download."""
