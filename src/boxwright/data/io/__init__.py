"""Point files, text tables, and how a dataset's are to be read."""
