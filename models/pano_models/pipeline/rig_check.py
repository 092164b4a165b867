"""The image that checks a rig: its panorama, with each camera outlined and named."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pano_kernels.geometry import Camera, Stitcher
from pano_models.labels import Classes
from pano_models.pipeline.stitching import Stitching


def outlined(stitching: Stitching, panorama: Image.Image, stitcher: Stitcher) -> Image.Image:
    """The panorama with the edge of what each camera sees, and its name."""
    pixels, names = np.array(panorama), []
    colours, centre = Classes.numbered(len(stitching.rig)).palette, stitching.rig.centre.tolist()
    for index, (camera, colour) in enumerate(zip(stitcher.sources, colours)):
        assert isinstance(camera, Camera)
        try:
            alone = Stitcher(
                camera,
                stitching.target,
                antialias=False,
                distance=stitching.options.distance,
                centre=centre,
            )
        except ValueError:
            names.append((f"{camera.name} is not in view", (0, 20 * index), colour))
            continue
        seen = alone.valid.numpy()
        padded = np.pad(
            np.pad(seen, ((2, 2), (0, 0))),
            ((0, 0), (2, 2)),
            "wrap" if stitching.target.wraps else "constant",
        )
        inner = padded[:-4, 2:-2] & padded[4:, 2:-2] & padded[2:-2, :-4] & padded[2:-2, 4:]
        pixels[seen & ~inner] = colour
        axis = stitching.target.project(camera.camera_to_rig[:3, 2])[0].numpy()
        places = np.argwhere(seen)[:, ::-1]
        names.append((camera.name, tuple(places[np.abs(places - axis).sum(1).argmin()]), colour))
    image = Image.fromarray(pixels)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(max(12, image.width // 100))
    for name, (x, y), colour in names:
        *_, width, height = draw.textbbox((0, 0), name, font)
        corner = (
            max(0, min(x - width / 2, image.width - width)),
            max(0, min(y - height / 2, image.height - height)),
        )
        draw.text(
            corner,
            name,
            "white",
            font,
            stroke_width=2,
            stroke_fill=tuple(each // 2 for each in colour),
        )
    return image
