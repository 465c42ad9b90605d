"""How SMOKE is fed, trained and run."""
