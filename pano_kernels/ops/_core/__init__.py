"""What every op shares: registration, backends, buffers, native loading and Triton launches."""
