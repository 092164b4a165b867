"""Our int8 beside NNCF's, for models that were trained on CamVid, on its validation split.

python bench/int8_accuracy.py CAMVID WEIGHTS [WEIGHTS ...]
"""

import argparse
import tempfile
from pathlib import Path

import openvino
import torch

from harness import runtimes
from pano_kernels.export import to_onnx
from pano_models import load_model, optimize
from pano_models.data.dataset import open_for_model
from pano_models.evaluation import scores
from pano_models.evaluation.evaluator import whole_images

_CALIBRATION_IMAGES = 16


def _images(model, camvid, split, most=None):
    data = open_for_model(model.classes, [camvid], split, classes=None, class_map=None)
    indices = range(0, len(data), -(-len(data) // most) if most else 1)
    return list(whole_images(model, data, None, indices, "Reading"))


def _nncf(model, typical):
    core = openvino.Core()
    with tempfile.TemporaryDirectory() as folder:
        to_onnx(model, (typical[0],), path := Path(folder, "model.onnx"))
        graph = core.read_model(path.read_bytes())
    quantized = runtimes.nncf_quantized(graph, [x.contiguous().numpy() for x in typical])
    compiled = core.compile_model(quantized, "CPU")
    return lambda x: model.as_labels(
        torch.from_numpy(compiled(x.contiguous().numpy())[0]).argmax(1)
    )


def row(camvid, weights):
    model = load_model(weights).eval()
    typical = [x for x, _ in _images(model, camvid, "train", _CALIBRATION_IMAGES)]
    images, truth = zip(*_images(model, camvid, "val"))
    ours = optimize(model, dtype=torch.int8, calibration=[(x,) for x in typical])
    labels = [
        torch.cat(list(map(predict, images)))
        for predict in (optimize(model).predict, ours.predict, _nncf(model, typical))
    ]
    names = model.classes.names
    mious = (
        scores.Scores(scores.count(each, torch.cat(truth), len(names)), names).whole["miou"]
        for each in labels
    )
    changed = ((each != labels[0]).double().mean() for each in labels[1:])
    return model.architecture[0], *(f"{x:.1f}" for x in mious), *(f"{x:.2%}" for x in changed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("camvid")
    parser.add_argument("weights", nargs="+")
    options = parser.parse_args()
    rows = [row(options.camvid, each) for each in options.weights]
    header = (
        "Network",
        "mIoU in float32",
        "Ours",
        "NNCF's",
        "Labels that we change",
        "That NNCF does",
    )
    for each in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(each)} |")
