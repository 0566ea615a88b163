"""Models as nodes: ONNX Runtime, PyTorch, and archives with a contract."""
