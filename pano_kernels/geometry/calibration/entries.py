"""What every reader returns: for each camera, those arguments of `Camera` that the file gives."""

from typing import Any

Entries = list[dict[str, Any]]

_MODELS = {
    **dict.fromkeys(
        ("plumb_bob", "rational_polynomial", "radtan", "radial-tangential", "none"), "pinhole"
    ),
    **dict.fromkeys(("equidistant", "equi", "fisheye"), "fisheye"),
}


class MissingOption(ValueError):
    """The file cannot say something, which the argument named `option` must."""

    def __init__(self, problem: str, option: str) -> None:
        super().__init__(problem, option)

    def __str__(self) -> str:
        return "{} with {}=".format(*self.args)


def lens_model(distortion_model: Any) -> str:
    """Our name for ROS's or Kalibr's."""
    if not isinstance(distortion_model, str) or distortion_model.lower() not in _MODELS:
        raise ValueError(
            f"the distortion model {distortion_model!r:.80} is not supported, only "
            f"{', '.join(_MODELS)}"
        )
    return _MODELS[distortion_model.lower()]
