"""Builds TensorRT engines, and runs them."""
