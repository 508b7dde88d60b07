"""The form that fusion works on. ONNX, Relax and Relay are all read into it; it imports no TVM."""
