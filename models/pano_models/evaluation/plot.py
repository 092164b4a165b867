"""The polar plot of scores by direction."""

import math

import numpy as np
from PIL import Image

from pano_kernels.extras import requires_extra
from pano_models.evaluation.scores import DIRECTIONS, Scores
from pano_models.labels import Classes


def polar(scores: Scores, offset: float) -> Image.Image:
    """IoU and accuracy around the circle, with the image's middle at the top."""
    with requires_extra("train", "the plot"):
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure
    figure = Figure((11, 5.5), layout="constrained")
    ring = [*scores.directions, scores.directions[0]]
    angles = [math.tau * ((index + 0.5) / DIRECTIONS - offset - 0.5) for index in range(len(ring))]
    for place, (key, overall, title) in enumerate(
        (("iou", "miou", "IoU"), ("accuracy", "pixel_accuracy", "Accuracy"))
    ):
        axes = figure.add_subplot(
            1, 2, place + 1, projection="polar", theta_offset=math.pi / 2, theta_direction=-1
        )
        for name, colour in zip(scores.names, Classes.named(scores.names).palette):
            values = np.array([each["classes"][name][key] for each in ring], float)
            axes.plot(angles, values, ".-", color=np.divide(colour, 255), linewidth=1)
        axes.plot(angles, np.array([each[overall] for each in ring], float), "k", linewidth=3)
        axes.set(title=f"{title}, %", ylim=(0, 100))
    legend = figure.legend(axes.lines, [*scores.names, "all"], loc="outside right center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]
