"""`build_engine`."""

import hashlib
import os
import re
import shlex
import warnings
from pathlib import Path
from typing import Any

import torch

from pano_kernels.export import targets
from pano_kernels.export.onnx import batch, graphs, session, validation
from pano_kernels.export.tensorrt import installation, plugin_library
from pano_kernels.files import atomic_write

NAME_PREFIX = f"{graphs.PRODUCER} "


def engine_name(onnx_path: Path) -> str:
    """What an engine is called inside, which ties it to the file that it was built from."""
    return NAME_PREFIX + hashlib.sha256(onnx_path.read_bytes()).hexdigest()


def trtexec_line(path: Path, target: targets.Target, precision: str, plugins: bool = False) -> str:
    """The command that builds and times the file on the target, in the file's folder."""
    if target.opset is None:
        files = {"deploy": ".prototxt", "model": ".caffemodel", "engine": ".engine"}
    else:
        files = {"onnx": path.suffix, "saveEngine": ".engine", "timingCacheFile": ".timings"}
    arguments = [f"--{flag}={path.with_suffix(suffix).name}" for flag, suffix in files.items()]
    arguments += ["--output=output"] if target.opset is None else []
    arguments += [f"--staticPlugins={plugin_library.USUAL_PATH}"] if plugins else []
    return f"trtexec {shlex.join(arguments)} {target.flags[precision]}"


def _build_with_rtx(trt: Any, builder: Any, network: Any, config: Any) -> Any:
    """Its default architectures omit Turing. Without a GPU, this builds for all of them."""
    known, log = trt.ComputeCapability, installation.logger(trt)

    def build_for(architectures: list[Any]) -> Any:
        config.num_compute_capabilities = len(architectures)
        if not all(
            config.set_compute_capability(architecture, i)
            for i, architecture in enumerate(architectures)
        ):
            return None
        return builder.build_serialized_network(network, config)

    if torch.cuda.is_available():
        return build_for([known.CURRENT])
    supported = [each for name, each in known.__members__.items() if name.startswith("SM")]
    plan = build_for(supported)
    if plan is None and (
        reason := re.search(r"for Turing \(SM75\): ([^.]*)", " ".join(log.messages))
    ):
        log.take()
        warnings.warn(
            f"The engine does not run on Turing, where TensorRT-RTX says: {reason[1]}. Build it "
            "there with TensorRT 10 or 11.",
            stacklevel=3,
        )
        plan = build_for([each for each in supported if each != known.SM75])
    return plan


def build_engine(
    onnx_path: str | os.PathLike[str],
    path: str | os.PathLike[str] | None = None,
    *,
    timing_cache: str | os.PathLike[str] | None = None,
    plugins: str | os.PathLike[str] | None = None,
) -> Path:
    """Build an engine for the current GPU, in the precision that the file is typed in.

    `path` is the ONNX file's, ending in .engine, unless given. `timing_cache` is a file that makes
    later builds quicker; by default the engine's, ending in .timings. `plugins` is the library
    for a file with plugin nodes; by default $PANO_PLUGIN_LIBRARY.
    """
    trt, source = installation.library(), Path(onnx_path)
    path = source.with_suffix(".engine") if path is None else Path(path)
    timings = path.with_suffix(".timings") if timing_cache is None else Path(timing_cache)
    if len({each.resolve() for each in (source, path, timings)}) < 3:
        raise ValueError("the ONNX file, the engine and the timing cache need a path each")
    model, target, log = graphs.read(source), installation.target_of(trt), installation.logger(trt)
    validation.check(model, target, str(source))
    plugin_library.load(trt, plugins, plugin_library.needed_by(model), source)

    log.take()
    builder = trt.Builder(log)
    # Before TensorRT 10, a graph's types are only hints, and INT8 needs a flag.
    strongly_typed = "float16" in target.flags
    flags = trt.NetworkDefinitionCreationFlag
    network = builder.create_network(
        1 << int(flags.STRONGLY_TYPED if strongly_typed else flags.EXPLICIT_BATCH)
    )
    parser = trt.OnnxParser(network, log)
    if not parser.parse(model.SerializeToString()):
        raise ValueError(f"TensorRT cannot read {source}: {parser.get_error(0)}")
    network.name = engine_name(source)
    config = builder.create_builder_config()
    config.clear_flag(
        trt.BuilderFlag.TF32
    )  # It would round the operands of offset and attention matmuls.
    if not strongly_typed and any(node.op_type == "QuantizeLinear" for node in model.graph.node):
        config.set_flag(trt.BuilderFlag.INT8)
    if max_batch := batch.limit(graphs.metadata(model)):
        profile = builder.create_optimization_profile()
        for spec in session.tensor_specs(model.graph.input, max_batch):
            profile.set_shape(spec.name, *(spec.at(n).shape for n in (1, max_batch, max_batch)))
        config.add_optimization_profile(profile)

    # One from another GPU or release is refused, and then replaced.
    for stored in (timings.read_bytes() if timings.exists() else b"", b""):
        cache = config.create_timing_cache(stored)
        if cache is not None and config.set_timing_cache(cache, False):
            break
    if trt.__name__ == installation.RTX:
        plan = _build_with_rtx(trt, builder, network, config)
    else:
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ValueError(f"{installation.describe(trt)} cannot build {source}: {log.take()}")
    for target_path, content in ((path, plan), (timings, cache and cache.serialize())):
        if content is not None:
            with atomic_write(target_path) as temporary:
                temporary.write_bytes(content)
    return path
