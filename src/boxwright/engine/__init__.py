"""Training and inference for any `Method`. Nothing here names a detector or a layout."""
