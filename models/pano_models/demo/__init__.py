"""The demo's weights, which know only the synthetic street, and the layout of its image."""

from pathlib import Path

WEIGHTS = Path(__file__).with_name("synthetic-street-only.safetensors")
