"""KITTI's object benchmark: its text files, its conventions and its folders."""
