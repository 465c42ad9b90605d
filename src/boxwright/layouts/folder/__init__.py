"""Folders of one's own files: the plain layout, and SUSTechPOINTS' and labelCloud's projects."""
