"""ONNX files that TensorRT takes: tracing, lowering, precisions and validation."""
