"""The `pano` command. Each subcommand imports torch only when it runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from pano_models.cli.options import Device, RigOptions, grouped

app = typer.Typer(
    help="Segment 360° imagery.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Inputs = Annotated[
    list[Path] | None,
    typer.Argument(
        help="Pictures, folders of them, or videos. With --rig: one for each camera, or a folder "
        "that has them under the cameras' names, or none for the rig file's own pictures.",
        show_default=False,
    ),
]


@app.command("info")
def show_info() -> None:
    """Show versions, the instruction set, the backends, and why any is unavailable."""
    from pano_models.cli.info import describe

    print("\n".join(describe()))


@app.command("demo")
def run_demo(device: Device = None) -> None:
    """Run the ops on a generated panorama, and time them beside plain PyTorch."""
    from pano_models.cli import demo, devices

    demo.run(devices.choose(device))


@app.command("stitch")
@grouped
def run_stitch(
    *,
    inputs: Inputs = None,
    out: Annotated[Path, typer.Option(help="A folder, or a .png, .jpg or .mp4 file.")],
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Also write NAME.check.png, with each camera outlined and named."
        ),
    ] = False,
    device: Device = None,
    options: RigOptions,
) -> None:
    """Join a rig's pictures or videos into panoramas."""
    from pano_models.cli import devices, stitch

    stitch.run(inputs or [], out, options, check, devices.choose(device))


@app.command("segment")
@grouped
def run_segment(
    *,
    inputs: Inputs = None,
    weights: Annotated[
        str,
        typer.Option(help="Our file, a published checkpoint, or a hub SegFormer's folder or name."),
    ],
    out: Annotated[Path, typer.Option(help="Where labels/ and overlays/ go.")],
    device: Device = None,
    max_pixels: Annotated[
        int,
        typer.Option(
            min=1, help="A larger picture is shrunk for the network. Its labels keep its full size."
        ),
    ] = 4096 * 2048,
    wrap: Annotated[
        bool | None,
        typer.Option(help="Give context across the seam of a 360° picture. On for a 360° --rig."),
    ] = None,
    per_camera: Annotated[
        bool,
        typer.Option("--per-camera", help="Segment each camera of --rig, then stitch the labels."),
    ] = False,
    options: RigOptions,
) -> None:
    """Write labels and a colour overlay for each picture or video."""
    from pano_models.cli import devices, segment

    segment.run(
        inputs or [], weights, out, devices.choose(device), max_pixels=max_pixels, wrap=wrap,
        per_camera=per_camera, options=options,
    )  # fmt: skip


def main() -> None:
    try:
        app()
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"pano: {error}")
