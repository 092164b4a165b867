"""The demo's image: the cameras and the panorama, above the labels and the truth."""

from collections.abc import Mapping

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from pano_models.io import images
from pano_models.labels import Classes

_GAP, _CAPTION = 6, 20  # pixels


def draw(
    frames: Mapping[str, Tensor], panorama: Tensor, labels: Tensor, truth: Tensor, classes: Classes
) -> Image.Image:
    height, width = panorama.shape[2:]
    sheet = Image.new("RGB", (2 * width + 3 * _GAP, 2 * (height + _CAPTION) + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)

    def place(caption: str, image: Image.Image, row: int, x: int) -> None:
        top = row * (height + _CAPTION)
        pen.text((x, top + 3), caption, "black", font)
        sheet.paste(image, (x, top + _CAPTION + (height - image.height) // 2))

    step, right = (width + _GAP) // len(frames), width + 2 * _GAP
    for index, (name, frame) in enumerate(frames.items()):
        small = images.as_image(frame)
        small.thumbnail((step - _GAP, height))
        place(f"{name.capitalize()} camera", small, 0, _GAP + index * step)
    place("Panorama", images.as_image(panorama), 0, right)
    for caption, each, x in (("Labels", labels, _GAP), ("Truth", truth, right)):
        place(caption, images.coloured(each[0].byte().cpu().numpy(), classes), 1, x)
    return sheet
