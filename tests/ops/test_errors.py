"""A wrong argument raises an error that names it, on every route."""

import pytest
import torch

import pano_kernels as pk

ones = torch.ones
TRIPLE = {"query": ones(2, 4, 3, 5), "key": ones(2, 4, 2, 2), "value": ones(2, 6, 2, 2)}
LOGITS = {"logits": ones(2, 3, 4, 5)}
VALID = {
    "deform_conv2d": {
        "input": ones(2, 4, 5, 6),
        "offset": ones(2, 18, 3, 4),
        "weight": ones(6, 4, 3, 3),
    },
    "deform_mlp": {"input": ones(2, 4, 5, 6), "offset": ones(2, 8, 5, 6), "weight": ones(6, 4)},
    "position_attention": TRIPLE,
    "fast_attention": TRIPLE,
    "channel_attention": {"x": ones(2, 4, 5, 6)},
    "remap": {"image": ones(2, 3, 4, 5).byte(), "coords": ones(1, 6, 7, 2)},
    "upsample_argmax": {**LOGITS, "size": (8, 9)},
    "upsample_cross_entropy": {**LOGITS, "target": ones(2, 8, 9).long()},
}
WRONG = {
    "deform_conv2d": [
        ("input", ones(4, 5, 6), r"must be \[B, C, H, W\]"),
        ("input", ones(2, 4, 5, 6).int(), "must be float32"),
        ("input", [1.0], "must be a tensor"),
        ("input", ones(2, 4, 0, 6), "may be empty only in its batch"),
        ("input", ones(2, 4, 2, 6), "smaller than the kernel"),
        ("input", ones(1).expand(2, 4, 2**16, 2**15), "limit is 2"),
        ("offset", ones(2, 9, 3, 4), "needs 18 channels"),
        ("offset", ones(2, 54, 3, 4), "has 3 groups"),
        ("offset", ones(1, 18, 3, 4), r"must have shape \[2, 18, 3, 4\]"),
        ("offset", ones(2, 18, 3, 4).double(), "is torch.float64"),
        ("offset", ones(2, 18, 3, 4, device="meta"), "is on meta"),
        ("weight", ones(6, 3, 3, 3), "does not divide"),
        ("weight", ones(5, 2, 3, 3), "has 5 outputs"),
        ("weight", ones(6, 4, 3, 3).half(), "is torch.float16"),
        ("bias", ones(5), "needs 6 values"),
        ("mask", ones(2, 18, 3, 4), r"must have shape \[2, 9, 3, 4\]"),
        ("stride", 0, "must be from 1"),
        ("padding", (0, -1), "must be from 0"),
        ("dilation", 1.5, "must be an int or a pair"),
    ],
    "deform_mlp": [
        ("offset", ones(2, 2, 5, 6), "needs 8 channels"),
        ("weight", ones(6, 2), r"must be \[O, 4\]"),
        ("weight", ones(6, 4, 1, 1), r"must be \[O, C\]"),
        ("mask", ones(2, 1, 5, 6), "must have shape"),
    ],
    "position_attention": [
        ("query", ones(2, 4, 15), "must be"),
        ("key", ones(2, 3, 2, 2), "needs query's 4 channels"),
        ("key", ones(2, 4, 0, 2), "may be empty only"),
        ("key", ones(1, 4, 2, 2), "has a batch of 1"),
        ("value", ones(2, 6, 4, 1), r"needs key's size \[2, 2\]"),
        ("value", ones(2, 6, 2, 2).half(), "is torch.float16"),
        ("value", ones(2, 6, 2, 2, device="meta"), "is on meta"),
        ("heads", 4, "must divide"),
        ("heads", 0, "must divide"),
        ("scale", torch.nan, "must be finite"),
    ],
    "fast_attention": [("key", ones(2, 3, 2, 2), "needs query's 4 channels")],
    "channel_attention": [
        ("x", ones(2, 4, 5, 6).long(), "must be float32"),
        ("x", None, "must be a tensor"),
    ],
    "remap": [
        ("image", ones(4, 5), "must be"),
        ("image", ones(2, 3, 4, 5).long(), 'use mode="nearest"'),
        ("image", ones(2, 3, 4, 5).cfloat(), "must be float32"),
        ("image", ones(1).expand(2, 3, 1, 2**23 + 1), "at most 2"),
        ("coords", ones(1, 6, 7, 3), r"must be \[2 or 1, h, w, 2\]"),
        ("coords", ones(3, 6, 7, 2), r"must be \[2 or 1"),
        ("coords", ones(1, 6, 7, 2).long(), "must be float32"),
        ("coords", ones(1, 6, 7, 2, device="meta"), "is on meta"),
        ("mode", "area", "must be"),
        ("fill", 256, "from 0 to 255"),
        ("fill", 0.5, "whole number"),
        ("fill", (0, 0, 0), "one number"),
    ],
    "upsample_argmax": [
        ("logits", ones(2, 0, 4, 5), "may be empty only"),
        ("size", (0, 3), "must be from 1"),
        ("size", (2**23, 3), "must be from 1 to 2"),
        ("size", (1, 2, 3), "must be an int or a pair"),
    ],
    "upsample_cross_entropy": [
        ("target", ones(2, 8, 9), "integer labels"),
        ("target", ones(2, 1, 8, 9).long(), r"must be \[B, H, W\]"),
        ("target", ones(3, 8, 9).long(), "has a batch of 3"),
        ("target", ones(2, 8, 9, device="meta").long(), "is on meta"),
        ("weight", ones(4), "needs 3 values"),
        ("weight", ones(3, requires_grad=True), "has no gradient"),
    ],
}


@pytest.mark.parametrize("route", ["auto", "reference"])
@pytest.mark.parametrize(
    ("op", "name", "value", "message"), [(op, *each) for op in WRONG for each in WRONG[op]]
)
def test_error_names_the_argument(route, op, name, value, message):
    with pk.use_backend(route):
        getattr(pk, op)(**VALID[op])
        with pytest.raises((TypeError, ValueError), match=f"^{op}: {name} .*{message}"):
            getattr(pk, op)(**{**VALID[op], name: value})
