"""`python -m pano_models`, which is how torchrun starts the command."""

from pano_models.cli import main

main()
