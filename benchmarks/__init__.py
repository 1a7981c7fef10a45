"""Speed and accuracy, measured against plain PyTorch. docs/benchmarks.md has the method."""
