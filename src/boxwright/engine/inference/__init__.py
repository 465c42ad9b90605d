"""Running a trained model, in PyTorch or another runtime."""
