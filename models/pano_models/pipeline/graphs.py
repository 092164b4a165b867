"""The modules that `pano export` writes."""

import json
from typing import Any

from torch import Tensor, nn

from pano_kernels.geometry import Stitcher
from pano_models.networks.segmenter import METADATA_KEY, Segmenter
from pano_models.pipeline.labeller import Labeller, check_unnormalised


class Logits(nn.Module):
    """From a preprocessed image [B, 3, H, W] to logits. `metadata` goes into the file."""

    def __init__(self, model: Segmenter, *, wrap: bool = False, **metadata: Any) -> None:
        super().__init__()
        self.model, self.wrap, self.metadata = model, wrap, metadata

    def export_metadata(self) -> dict[str, str]:
        description = json.loads(self.model.export_metadata()[METADATA_KEY])
        return {METADATA_KEY: json.dumps({**description, "wrap": self.wrap, **self.metadata})}

    def forward(self, x: Tensor) -> Any:
        return self.model.logits(x, wrap=self.wrap)


class Pipeline(Logits):
    """From uint8 RGB frames [B, H, W, 3] to int32 labels [B, h, w], with 255 for void and unseen.

    It takes one frame, or one for each camera of `stitcher`. Its second result is the network's
    logits, for `to_onnx` to check: pass `output_names=["labels", None]`.
    """

    def __init__(
        self,
        model: Segmenter,
        stitcher: Stitcher | None = None,
        *,
        wrap: bool = False,
        **metadata: Any,
    ) -> None:
        super().__init__(model, wrap=wrap, **metadata)
        if stitcher is not None:
            check_unnormalised("Pipeline", stitcher)
        self.stitcher = stitcher

    def forward(self, *frames: Tensor) -> tuple[Tensor, Tensor]:
        planes = [each.float().permute(0, 3, 1, 2) for each in frames]
        labeller = Labeller(self.model, self.wrap, for_export=True)
        (labels,), _, logits = labeller(planes, self.stitcher)
        assert logits is not None
        return labels.int(), logits
