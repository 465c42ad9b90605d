"""Varied towns as any LiDAR sees them, for a model that is to work on real scans."""
