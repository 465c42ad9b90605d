"""SMOKE: one image to 3D boxes. `coder.py` holds its eight-number code, which works by itself."""
