"""Whole networks: image to labels beside the runtimes, and a training step beside PyTorch."""

import contextlib
import copy
import functools
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import pano_kernels as pk
from harness import runtimes
from harness.case import Case, Contender, compiled_with_graphs
from harness.module_cases import Module, without_our_kernels
from pano_kernels.nn import deform
from pano_kernels.ops import fused
from pano_models import create_model, optimize
from pano_models.networks import mit
from support import lively

# Over twice the share of labels that change when a CPU rounds each convolution's operands to TF32.
# With random weights, the deep convolutional networks amplify any rounding.
_TF32_LABEL_ERRORS = {"danet": 0.22, "erfnet": 0.25, "enet": 0.07, "fanet": 0.03}


class _Labels(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model.predict(x)


def _operator_conv(x, offset, weight, bias, stride, padding, dilation, mask, wrap, groups=1):
    window = {"strides": list(stride), "pads": 2 * list(padding), "offset_group": groups}
    shape = len(x), len(weight), *offset.shape[2:]
    operands = x, weight, offset, bias, mask
    return torch.onnx.ops.symbolic(
        "DeformConv", operands, window, dtype=x.dtype, shape=shape, version=19
    )


def _operator_mlp(x, offset, weight, bias, mask, wrap):
    return _operator_conv(
        x, offset, weight[..., None, None], bias, (1, 1), (0, 0), 1, mask, wrap, x.shape[1]
    )


@functools.lru_cache(2)
def _exported(case, with_operator):
    """What `pano export` writes, with the argmax; or the same on DeformConv and SDPA."""
    module, x = _Labels(case.model).eval(), torch.randn(1, 3, *case.size)
    if not with_operator:
        from pano_kernels.export import to_onnx

        with tempfile.TemporaryDirectory() as folder:
            to_onnx(module, (x,), path := Path(folder, "model.onnx"), input_names=["x"])
            return path.read_bytes()
    with (
        pk.use_backend("reference"),
        mock.patch.multiple(deform, deform_conv2d=_operator_conv, deform_mlp=_operator_mlp),
        mock.patch.object(mit, "attend_with_kernel", mit.attend_with_sdpa),
    ):
        program = torch.onnx.export(
            module, (x,), input_names=["x"], opset_version=19, verbose=False
        )
    return program.model_proto.SerializeToString()


@dataclass(frozen=True)
class Inference(Case):
    """The image is float32 whatever the precision, which is the contender's own."""

    name: str
    size: tuple[int, int] = (400, 2048)
    precision: str = "float32"

    can_be_captured = False  # Ours replays a graph of its own.

    @property
    def tf32_errors(self):
        return _TF32_LABEL_ERRORS.get(self.name, 0.005), 0

    @property
    def inexact(self):
        """They round coordinates to half precision too, which ruins the labels."""
        peer = {"bfloat16": "openvino", "float16": "compiled-half"}.get(self.precision)
        return [(peer, "float32")]

    @property
    def model(self):
        return _network(self.name)

    def draw(self, batch, normal):
        return {"x": normal(batch, 3, *self.size)}

    def tolerance(self, dtype):
        """Of labels that differ. Random weights leave many pixels close to a tie."""
        return {"float32": 2e-3, "float16": 0.03, "bfloat16": 0.2}[self.precision]

    def flops(self, batch):
        """The published network's, before any rewrite."""
        with (
            torch.device("meta"),
            pk.use_backend("reference"),
            FlopCounterMode(display=False) as count,
        ):
            create_model(self.name).eval().predict(torch.empty(batch, 3, *self.size))
        return count.get_total_flops()

    def trusted(self, x):
        return _labels(self.name, self.size, x.device, len(x))

    def _plain(self, operands):
        return without_our_kernels()(self.model.to(operands["x"].device).predict)

    def _optimized(self, operands):
        if self.precision == "bfloat16" and not operands["x"].is_cuda and not fused.has_bfloat16():
            pytest.skip("this CPU has no bfloat16")
        model = self.model.to(operands["x"].device)
        frozen = optimize(model, dtype=getattr(torch, self.precision), cuda_graphs=True)
        predict = functools.partial(frozen.predict)
        predict.release = frozen.release_memory
        return predict

    def _engine(self, operands):
        pytest.importorskip("tensorrt_rtx")
        from pano_kernels import export

        with tempfile.TemporaryDirectory() as folder:
            module, path = _Labels(self.model), Path(folder, "model.onnx")
            export.to_onnx(module, (operands["x"],), path, "modern", precision=self.precision)
            engine = export.Engine(export.build_engine(path))
        return lambda x: engine(x)

    def _compiled(self, operands):
        """Under autocast, where torchvision's op runs in float32."""
        model, dtype = self.model.to(operands["x"].device), getattr(torch, self.precision)

        def predict(x):
            with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
                return model.predict(x)

        return compiled_with_graphs(predict, without_our_kernels)

    def _compiled_half(self, operands):
        model = copy.deepcopy(self.model).to(operands["x"].device, torch.float16)
        return compiled_with_graphs(lambda x: model.predict(x.half()), without_our_kernels)

    def exports(self):
        """What makes each ONNX file, by its contenders' suffix."""
        return {
            suffix: lambda _, suffix=suffix: _exported(
                Inference(self.name, self.size), bool(suffix)
            )
            for suffix in (("", "-operator") if "trans4pass" in self.name else ("",))
        }

    def contenders(self):
        found = {
            "ours": Contender(self._optimized, backward=False),
            "compiled": Contender(self._compiled, ("cuda",), backward=False),
            "ours-engine": Contender(self._engine, ("cuda",), backward=False),
        }
        if self.precision == "float16":
            found["compiled-half"] = Contender(self._compiled_half, ("cuda",), backward=False)
        exact = self.precision == "float32"
        if exact and self.size == (400, 2048):
            eager = Contender(
                lambda operands: self.model.to(operands["x"].device).predict, backward=False
            )
            found |= {
                "ours-eager": eager,
                "plain": Contender(self._plain, backward=False),
            }
        for suffix, make in self.exports().items():
            found[f"openvino{suffix}"] = runtimes.openvino(make, "f32" if exact else "bf16")
            if exact:
                found[f"onnxruntime{suffix}"] = runtimes.onnx_runtime(make)
        return found


@dataclass(frozen=True)
class Quantized(Inference):
    """Our fastest precision beside OpenVINO's. Each quantizer sees the timed image."""

    precision: str = "int8"

    shows_errors, flops = True, None

    def _optimized(self, operands):
        options = {"calibration": [(operands["x"],)], "tolerance": math.inf}
        frozen = optimize(self.model, dtype=torch.int8, **options)
        predict = functools.partial(frozen.predict)
        predict.release = frozen.release_memory
        return predict

    def contenders(self):
        found = {"ours": Contender(self._optimized, ("cpu",), backward=False)}
        for suffix, make in self.exports().items():
            found |= runtimes.openvino_at_its_fastest(make, suffix)
        return found


@functools.lru_cache(1)
def _network(name):
    with pk.use_backend("reference"):  # A peer needs no build.
        return lively.network(name)


@functools.lru_cache(1)
def _labels(name, size, device, batch):
    x = Inference(name, size).operands(batch, device)["x"]
    with without_our_kernels() if x.is_cuda else contextlib.nullcontext():
        return _network(name).to(device).predict(x)


class Training(Module):
    """A step's loss, and its gradients."""

    only_backward, can_be_captured = True, False

    def apply(self, module, x):
        torch.manual_seed(0)
        return _loss(module.train(), x)


class GpuTraining(Training):
    """Without stochastic depth, for which compiled code would draw other numbers."""

    def apply(self, module, x):
        return _loss(module, x)

    @functools.cached_property
    def module(self):
        module = super().module.train()
        for block in module.modules():
            if isinstance(block, mit.Block):
                block.drop = 0
        return module

    def _compiled(self, context, operands):
        module = self.on(operands["x"].device)
        return compiled_with_graphs(lambda x: _loss(module, x), context)

    def contenders(self):
        contexts = {"compiled": without_our_kernels, "ours-compiled": contextlib.nullcontext}
        return super().contenders() | {
            who: Contender(functools.partial(self._compiled, each))
            for who, each in contexts.items()
        }


def _loss(module, x):
    target = torch.zeros_like(x[:, 0], dtype=torch.int64)
    return sum(module.loss(each, target) for each in module.heads(x)[:2] if each is not None)


TRANS4PASS = (
    "trans4pass_tiny",
    "trans4pass_small",
    "trans4pass_plus_tiny",
    "trans4pass_plus_small",
)
OTHERS = ("danet", "fanet", "erfnet", "enet")
_SIZES = {"": (400, 2048), "-512x1024": (512, 1024), "-344x1112": (344, 1112)}
INFERENCE = {
    **{
        f"{name}{suffix}": Inference(name, size)
        for name in (*TRANS4PASS, *OTHERS)
        for suffix, size in _SIZES.items()
    },
    **{f"{name}-bfloat16": Inference(name, precision="bfloat16") for name in TRANS4PASS},
    **{
        f"{name}{suffix}-int8": Quantized(name, size)
        for name in (*TRANS4PASS, *OTHERS, "segformer_b1")
        for suffix, size in _SIZES.items()
    },
    "segformer_b1": Inference("segformer_b1"),
    "trans4pass_tiny-64x256": Inference("trans4pass_tiny", (64, 256)),
}
# Cases of one network and size follow each other, and so share their exported files.
INFERENCE = dict(sorted(INFERENCE.items(), key=lambda item: (item[1].name, item[1].size)))
TEN_TIMES = {
    f"{name}-x10": Inference(name, (2000, 4096)) for name in ("trans4pass_tiny", "fanet", "enet")
}
HALF_INFERENCE = {"trans4pass_tiny-float16": Inference("trans4pass_tiny", precision="float16")}
TRAINING = {
    f"{name}-step": Training(functools.partial(create_model, name), 3, (512, 512))
    for name in ("trans4pass_tiny", "trans4pass_plus_tiny", *OTHERS)
}
GPU_TRAINING = {
    "trans4pass_tiny-step": GpuTraining(lambda: create_model("trans4pass_tiny"), 3, (512, 512))
}
