"""The output ops that are timed."""

from dataclasses import dataclass

import torch.nn.functional as F

import pano_kernels as pk
from harness.case import Case, plain


@dataclass(frozen=True)
class Upsample(Case):
    classes: int
    size: tuple[int, int]
    out_size: tuple[int, int]

    def draw(self, batch, normal):
        return {"logits": 3 * normal(batch, self.classes, *self.size)}

    def flops(self, batch):
        return 3 * batch * self.classes * self.out_size[0] * self.out_size[1]

    def resized(self, logits):
        return F.interpolate(logits, self.out_size, mode="bilinear", align_corners=True)


class Argmax(Upsample):
    def contenders(self):
        contenders = {
            "ours": lambda logits: pk.upsample_argmax(logits, self.out_size, align_corners=True),
            "eager": self.trusted,
            "eager-max": lambda logits: self.resized(logits).max(1).indices,
        }
        return {who: plain(each)._replace(backward=False) for who, each in contenders.items()}

    def trusted(self, logits):
        return self.resized(logits).argmax(1)


class Loss(Upsample):
    def draw(self, batch, normal):
        target = (1e3 * normal(batch, *self.out_size)).long() % (self.classes + 1)
        return super().draw(batch, normal) | {
            "target": target.masked_fill(target == self.classes, 255)
        }

    def contenders(self):
        return {"ours": plain(self.ours), "eager": plain(self.trusted)}

    def ours(self, logits, target):
        return pk.upsample_cross_entropy(logits, target, align_corners=True)

    def trusted(self, logits, target):
        return F.cross_entropy(self.resized(logits), target, ignore_index=255)


TUNED = {
    "argmax19": Argmax(19, (100, 512), (400, 2048)),
    "loss19": Loss(19, (100, 512), (400, 2048)),
}
UNTUNED = {"argmax45": Argmax(45, (44, 65), (692, 1030)), "loss45": Loss(45, (44, 65), (692, 1030))}
