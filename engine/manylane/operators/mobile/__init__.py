"""What TFLite's models need and ONNX lacks."""
