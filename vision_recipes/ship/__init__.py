"""Using a trained model: load, predict, evaluate, index, explain, export and quantize."""
