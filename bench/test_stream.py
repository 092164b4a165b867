"""`Predictor.stream` on a GPU: the time a frame, from uint8 on the host to labels there."""

import contextlib
import itertools

import numpy as np
import pytest
import torch

from harness import jobs
from harness.measure import Run, without_tf32
from harness.model_cases import HALF_INFERENCE
from harness.module_cases import without_our_kernels
from pano_models import Predictor

_WARM_UP_FRAMES, _FRAMES = 8, 50
RUNS = {
    name: Run(f"stream-{name}", "cuda", 1, "uint8", "nhwc", False, "ours")
    for name in HALF_INFERENCE
}


@without_tf32()
def trusted_labels(model, frame):
    with without_our_kernels():
        x = model.preprocessing(torch.tensor(frame, device="cuda")[None].permute(0, 3, 1, 2))
        return model.predict(x)[0].cpu().numpy()


@pytest.mark.parametrize("name", RUNS, ids=[f"{run.work}-{run.who}" for run in RUNS.values()])
def test_stream(benchmark, name):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    case, run = HALF_INFERENCE[name], RUNS[name]
    model = case.model.cuda()
    frames = np.random.default_rng(0).integers(0, 256, (3, *case.size, 3), np.uint8)
    expected = itertools.cycle([trusted_labels(model, each) for each in frames])
    predictor = Predictor(model, precision=case.precision)
    with contextlib.closing(predictor.stream(itertools.cycle(frames))) as stream:
        for labels in itertools.islice(stream, _WARM_UP_FRAMES):
            assert (labels != next(expected)).mean() < case.tolerance(run.dtype)
        benchmark.group = run.work
        with jobs.alone():
            benchmark.pedantic(stream.__next__, rounds=7, iterations=_FRAMES, warmup_rounds=1)
    benchmark.extra_info.update(run._asdict())
