"""nuScenes' tables and submissions, and other datasets in that schema."""
