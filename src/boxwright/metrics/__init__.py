"""The benchmarks' official scores. Nothing here imports PyTorch."""
