"""Every backend's output ops against torch's resize, argmax and cross-entropy."""

import dataclasses
import math

import pytest
import torch

import pano_kernels as pk
from support import compare
from support.upsample import Loss

SHAPES = {
    "four_times": Loss(19, (10, 67), (40, 268), batch=1),
    "uneven": Loss(3, (18, 5), (43, 37), weighted=False),
    "sixteen_times": Loss(2, (2, 3), (32, 48)),
    "same": Loss(4, (5, 17), (5, 17)),
    "shrinking": Loss(6, (20, 45), (7, 9)),
    "from_one": Loss(5, (1, 1), (6, 3)),
    "to_one": Loss(5, (4, 3), (1, 1)),
    "many_classes": Loss(150, (2, 3), (5, 20), batch=1),
}
shapes = pytest.mark.parametrize("case", SHAPES.values(), ids=SHAPES)
corners = pytest.mark.parametrize("align_corners", [False, True])


@shapes
@corners
def test_loss(backend, case, align_corners):
    dataclasses.replace(case, align_corners=align_corners).check(backend)


def assert_picks_the_largest(case, logits):
    labels = pk.upsample_argmax(logits, case.out_size, align_corners=case.align_corners).cpu()
    resized = case.resized(logits.cpu().double())
    assert labels.dtype == torch.int64
    assert labels.shape == (case.batch, *case.out_size)
    assert (resized.amax(1) - resized.gather(1, labels[:, None])[:, 0] < 1e-4).all()


@shapes
@corners
@pytest.mark.sampled
def test_argmax(backend, case, align_corners):
    case = dataclasses.replace(case, align_corners=align_corners)
    assert_picks_the_largest(case, case.operands()["logits"].to(backend.device))


@pytest.mark.parametrize("dtype", compare.DTYPES, ids=str)
@pytest.mark.parametrize("layout", compare.LAYOUTS)
@pytest.mark.sampled
def test_argmax_types_and_layouts(backend, dtype, layout):
    case = Loss(19, (3, 18), (9, 40))
    logits = case.operands()["logits"].to(backend.device, dtype)
    assert_picks_the_largest(case, compare.LAYOUTS[layout](logits))


@pytest.mark.parametrize(
    ("values", "winner"),
    [
        ([1, 3, 3, 2], 1),
        ([1, math.nan, 9, math.nan], 1),
        ([-math.inf, -5, -math.inf, -7], 1),
        ([-math.inf] * 4, 0),
    ],
    ids=["tie", "nan", "masked", "all_masked"],
)
def test_argmax_special_values(backend, values, winner):
    logits = torch.tensor(values, device=backend.device).float().view(1, 4, 1, 1).repeat(1, 1, 2, 2)
    assert (pk.upsample_argmax(logits, (5, 7)) == winner).all()
    by_pixel = logits.contiguous(memory_format=torch.channels_last)
    assert (pk.upsample_argmax(by_pixel, (2, 2)) == winner).all()


@pytest.mark.parametrize("classes", [3, 19])
@pytest.mark.sampled
def test_argmax_at_the_same_size(backend, classes):
    logits = torch.randn(2, 3, 40, classes + 1).permute(0, 3, 1, 2)[:, 1:, :, :37] - 5
    labels = pk.upsample_argmax(logits.to(backend.device), (3, 37))
    assert torch.equal(labels.cpu(), logits.argmax(1))


def test_argmax_of_an_empty_batch(backend):
    assert pk.upsample_argmax(torch.ones(0, 3, 2, 2, device=backend.device), 5).shape == (0, 5, 5)


def skip_without_loss(backend):
    if backend.name not in Loss.backends:
        pytest.skip(f"the loss has no {backend.name} kernel")


def loss_and_gradient(backend, logits, target, **options):
    def loss(logits):
        return pk.upsample_cross_entropy(logits, target.to(backend.device), **options)

    skip_without_loss(backend)
    return compare.with_gradients(loss, {"logits": logits}, backend.device).values()


@pytest.mark.parametrize("ignored", [255, -100, 1])
def test_all_ignored_gives_zero(backend, ignored):
    target = torch.full((2, 7, 9), ignored)
    loss, gradient = loss_and_gradient(
        backend, torch.randn(2, 3, 2, 4), target, ignore_index=ignored
    )
    assert loss == 0
    assert not gradient.any()


def test_masked_class_and_byte_labels(backend):
    logits = torch.tensor([1000, -math.inf, 1000]).view(1, 3, 1, 1).repeat(1, 1, 2, 2)
    loss, gradient = loss_and_gradient(backend, logits, torch.zeros(1, 5, 7, dtype=torch.uint8))
    assert loss.item() == pytest.approx(math.log(2), rel=1e-4)
    assert gradient.isfinite().all()
    assert not gradient[:, 1].any()


def test_nan_logit_reaches_the_loss(backend):
    logits = torch.randn(1, 3, 2, 4)
    logits[0, 1, 1, 2] = torch.nan
    loss, gradient = loss_and_gradient(backend, logits, torch.zeros(1, 5, 7, dtype=torch.int64))
    assert loss.isnan()
    assert gradient.isnan().any()


@pytest.mark.parametrize("label", [3, -1, 2**32])
def test_label_out_of_range(backend, label, run_python):
    skip_without_loss(backend)
    target = torch.zeros(1, 5, 7, dtype=torch.int64)
    target[0, 4, 6] = label
    if backend.name != "cuda":
        with pytest.raises(IndexError, match=str(label)):
            pk.upsample_cross_entropy(torch.randn(1, 3, 2, 4), target)
    elif label == 3:  # A device assert ends the process's use of the GPU.
        result = run_python(f"""
            logits = torch.ones(1, 3, 2, 4, device="{backend.device}")
            with pk.use_backend("cuda"):
                pk.upsample_cross_entropy(logits, logits.new_full((1, 5, 7), 3).long()).item()
        """)
        assert result.returncode != 0
        assert "label out of range" in result.stdout + result.stderr
