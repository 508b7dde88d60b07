"""From a model's name or folder to a float ONNX model. No code of the model's own is ever run."""
