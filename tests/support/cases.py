"""Files as other tools write them, and their right values, none computed by pano_kernels."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "cases"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))
