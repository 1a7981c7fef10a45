"""Using a trained model: loading, `predict`, `evaluate`, `export` and `quantize`."""
