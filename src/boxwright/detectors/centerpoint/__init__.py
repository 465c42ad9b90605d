"""How CenterPoint is fed, trained and run."""
