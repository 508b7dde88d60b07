"""`InferenceSession`: onnxruntime's interface over our compiler and runtime."""
