"""The public names for models as exported files, and for those files as models."""

from pano_models.pipeline.exported import Exported
from pano_models.pipeline.graphs import Logits, Pipeline

__all__ = ["Exported", "Logits", "Pipeline"]
