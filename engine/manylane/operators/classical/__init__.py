"""Machine learning without neural networks: ai.onnx.ml, and strings."""
