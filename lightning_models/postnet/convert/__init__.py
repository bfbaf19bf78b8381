"""Reading the originals' checkpoints, and writing ONNX."""
