"""The speed and memory targets. Each is a check of one piece of work's rows, by contender."""

import re

_MEGABYTE = 10**6
# The most launches and bytes for a frame of 400×2048 to labels, on a GPU in float16.
FRAME_COUNTS = {"trans4pass_tiny": (120, 1200 * _MEGABYTE)}


def peers(rows, pattern=".*"):
    return [
        row
        for who, row in rows.items()
        if not who.startswith("ours") and re.fullmatch(pattern, who)
    ]


def faster(factor, pattern=".*", who="ours"):
    def holds(rows, forward):
        others = peers(rows, pattern)
        if not others or who not in rows:
            return None
        return min(row["median"] for row in others) >= factor * rows[who]["median"]

    return holds


def _speed_rule(over_roofline):
    def holds(rows, forward):
        return (
            faster(2)(rows, forward)
            or rows["ours"]["median"] <= over_roofline * rows["ours"]["roofline"]
        )

    return holds


def _within(seconds):
    return lambda rows, _: rows["ours"]["median"] <= seconds


def _within_five_forwards(rows, forward):
    return rows["ours"]["median"] <= 5 * forward["ours"]["median"] if forward else None


def _extra_memory(megabytes):
    return lambda rows, _: rows["ours"]["peak"] - rows["ours"]["results"] < megabytes * _MEGABYTE


def _leaner(factor, peer):
    return lambda rows, _: (
        factor * rows["ours"]["peak"] <= rows[peer]["peak"] if peer in rows else None
    )


def _as_close_as_nncf(rows, _):
    others = peers(rows, ".*int8.*")
    return rows["ours"]["error"] <= min(row["error"] for row in others) if others else None


_DEFORM, _ATTENTION = r"(stem|dpe|dmlp|dcn)", r"(position|encoder|channel|fast)\d"
_SPECIFIED = r"(stem|dpe64|dpe320|dmlp)-"

# (a pattern for the work's name, what a miss is called, the check)
TARGETS = [
    (rf"cpu-({_DEFORM}|{_ATTENTION})(?!.*-x10).*forward", "speed rule", _speed_rule(1.25)),
    (r"cpu-(stem|dmlp).*forward", "3× peers", faster(3)),
    (rf"cpu-{_DEFORM}.*backward", "15× torchvision", faster(15)),
    (rf"cpu-{_DEFORM}.*backward", "5 forwards", _within_five_forwards),
    (rf"cpu-{_DEFORM}.*forward", "64 MB", _extra_memory(64)),
    (rf"cpu-{_ATTENTION}.*backward", "2× PyTorch", faster(2)),
    (r"cpu-position32768", "300 MB", _extra_memory(300)),
    (r"cpu-boundary", "2× PyTorch", faster(2)),
    (r"cpu-argmax", "5× PyTorch", faster(5)),
    (r"cpu-loss.*backward", "3× PyTorch", faster(3)),
    (r"cpu-(remap|nearest|rig\d|view)", "2× OpenCV", faster(2, "opencv.*")),
    (r"cpu-(remap|nearest).*float32.*forward", "3× grid_sample", faster(3, "grid_sample")),
    (r"(cpu|cuda)-(remap|nearest|rig\d|view)", "2× grid_sample", faster(2, "grid_sample")),
    (
        r"cpu-trans4pass(?!.*(bfloat16|int8|-x10)).*forward",
        "2× or 1.35× roofline",
        _speed_rule(1.35),
    ),
    (r"cpu-trans4pass.*forward", "a third of the memory", _leaner(3, "plain")),
    (r"cpu-trans4pass.*bfloat16", "1.5× OpenVINO", faster(1.5, "openvino.*")),
    (r"cpu-(danet|fanet|erfnet|enet)(?!.*int8).*forward", "1.15× the best", faster(1 / 1.15)),
    (r"cpu-trans4pass.*int8", "2.5× OpenVINO", faster(2.5)),
    (r"cpu-enet.*int8", "2× OpenVINO", faster(2)),
    (r"cpu-(danet|fanet|erfnet|segformer).*int8", "1.3× OpenVINO", faster(1.3)),
    (r"cpu-.*int8", "NNCF's error", _as_close_as_nncf),
    (r"cpu-trans4pass.*step", "3× plain", faster(3)),
    (r"cpu-trans4pass.*step", "half the memory", _leaner(2, "plain")),
    (r"cpu-any-", "faster than OpenVINO", faster(1, "openvino.*")),
    (r"cpu-any-(?!.*int8)", "1.5× OpenVINO", faster(1.5, "openvino")),
    (r"cpu-segment-", "90% of the model", faster(0.9)),
    (r"cpu-import", "0.2 s", _within(0.2)),
    (r"cpu-help", "0.3 s", _within(0.3)),
    (r"cuda-trans4pass_tiny-float16", "1,000 FPS", _within(1 / 1000)),
    (r"cuda-trans4pass_tiny-(float16|step)", "2× compiled", faster(2, "compiled.*")),
    (rf"cuda-{_SPECIFIED}.*forward", "5× torchvision", faster(5, "torchvision")),
    (rf"cuda-{_SPECIFIED}.*backward", "3× torchvision", faster(3, "torchvision")),
    (rf"cuda-{_SPECIFIED}", "2× compiled", faster(2, "compiled")),
    (rf"cuda-{_SPECIFIED}", "half the memory", _leaner(2, "torchvision")),
    (rf"cuda-{_SPECIFIED}", "CUDA C++ 1.5×", faster(1.5, "torchvision", "ours-cuda")),
    (r"cuda-position", "1.5× SDPA", faster(1.5, "sdpa.*")),
    (r"cuda-(channel|fast|argmax|loss)", "2× eager", faster(2, "eager.*")),
]


def verdicts(work, works):
    """(name, whether it is met) for each target that this work's rows can decide."""
    rows, forward = works[work], works.get(work.replace("backward", "forward"))
    found = (
        (name, holds(rows, forward)) for pattern, name, holds in TARGETS if re.match(pattern, work)
    )
    return [(name, met) for name, met in found if met is not None]
