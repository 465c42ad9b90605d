"""The detectors, and the pieces that they share."""
