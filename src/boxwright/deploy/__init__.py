"""Models in from other toolkits, and out to other runtimes."""
