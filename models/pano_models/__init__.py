"""Networks and the `pano` command."""
