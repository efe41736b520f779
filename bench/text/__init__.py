"""Embedding and reranking, beside ONNX Runtime, fastembed and sentence-transformers."""
