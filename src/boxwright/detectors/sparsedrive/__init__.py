"""How SparseDrive is fed, trained and run."""
