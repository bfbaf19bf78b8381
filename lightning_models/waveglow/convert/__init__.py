"""Reading the original's checkpoints, and writing ONNX."""
