"""The README's chart: our speed over the fastest peer's, for the headline work."""

import io

from harness import targets

_NETWORKS = {
    "Trans4PASS tiny": "trans4pass_tiny",
    "Trans4PASS+ small": "trans4pass_plus_small",
    "DANet": "danet",
    "FANet": "fanet",
    "ERFNet": "erfnet",
    "ENet": "enet",
    "torchvision's FCN": "any-fcn_resnet50-416x1056",
    "torchvision's LR-ASPP": "any-lraspp_mobilenet_v3_large-416x1056",
    "timm's ResNet-18": "any-resnet18-416x1056",
    "timm's ResNeXt-50": "any-resnext50_32x4d-416x1056",
    "timm's ConvNeXt tiny": "any-convnext_tiny-416x1056",
}
_HEADLINES = {
    **{
        f"{title}, {precision}": f"{name}{suffix}-b1-float32-nchw-forward"
        for title, name in _NETWORKS.items()
        for precision, suffix in (("int8", "-int8"), ("float32", ""))
    },
    "Trans4PASS training step": "trans4pass_tiny-step-b2-float32-nchw-backward",
    "Deformable stem": "stem-b1-float32-nchw-forward",
    "Deformable MLP": "dmlp-b1-float32-nchw-forward",
    "Wide deformable convolution": "dpe64-b1-float32-nchw-forward",
    "The same with backward": "dpe64-b1-float32-nchw-backward",
    "Position attention": "position3200-b1-float32-nchw-forward",
    "Channel attention": "channel3200-b1-float32-nchw-forward",
    "Fast attention": "fast3200-b1-float32-nchw-forward",
    "Resize and argmax": "argmax19-b1-float32-nchw-forward",
    "Three-camera stitch": "rig3-b1-uint8-nhwc-forward",
    "Nearest remap": "nearest1-b1-uint8-nhwc-forward",
}
_GAIN, _LOSS, _TEXT = "#2a78b5", "#c8452f", "#777777"  # legible on light and dark pages


def svg(works):
    import matplotlib
    from matplotlib.figure import Figure

    bars = {}
    for title, work in _HEADLINES.items():
        rows = works[f"cpu-{work}"]
        peer = min(targets.peers(rows), key=lambda row: row["median"])
        name = peer["who"].partition("-")[0] + " int8" * ("int8" in peer["who"])
        bars[title] = peer["median"] / rows["ours"]["median"], name
    style = dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _TEXT)
    with matplotlib.rc_context(
        {**style, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    ):
        axes = Figure((7, 0.25 * len(bars) + 0.6), layout="constrained").subplots()
        for place, (ratio, peer) in enumerate(bars.values()):
            axes.barh(place, ratio - 1, 0.65, 1, color=_GAIN if ratio >= 1 else _LOSS)
            axes.text(1.03 * max(ratio, 1), place, f"{ratio:.2f}× {peer}", va="center")
        axes.set(
            xscale="log",
            xlim=(0.5, 150),
            xlabel="Our speed over the fastest peer's, on two CPU cores",
        )
        axes.set_xticks([0.5, 1, 2, 4, 8, 16, 32], ["½", *"1248", "16", "32"])
        axes.set_yticks(range(len(bars)), list(bars))
        axes.minorticks_off(), axes.invert_yaxis(), axes.margins(y=0.01)
        axes.spines[:].set_visible(False), axes.tick_params(length=0)
        axes.axvline(1, color=_TEXT, linewidth=0.8)
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        axes.figure.savefig(
            text := io.StringIO(), format="svg", transparent=True, metadata=metadata
        )
    return text.getvalue()
