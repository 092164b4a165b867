"""The nodes of our TensorRT plugins, which docs/plugins.md defines."""
