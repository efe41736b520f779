"""The ONNX importer. `model.read_onnx` is its entry, and imports `onnx`, which is slow."""
