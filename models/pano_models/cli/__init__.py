"""The `pano` command. Each subcommand imports torch only when it runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Segment 360° imagery.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. The default is a GPU if there is one.")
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


@app.command("segment")
def run_segment(
    inputs: Annotated[list[Path], typer.Argument(help="Pictures, or folders to search for them.")],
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
) -> None:
    """Write a label PNG and a colour overlay for each picture."""
    from pano_models.cli import jobs

    planned = jobs.plan(inputs, out)
    from pano_models.cli import devices, segment

    if failures := segment.run(planned, weights, devices.choose(device), max_pixels):
        sys.exit(f"pano: {failures} of {len(planned)} pictures failed")


def main() -> None:
    try:
        app()
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"pano: {error}")
