"""Other toolkits' checkpoints. `convert.py` is the way in; each family has its own plan."""
