"""Frames to labels, for Python and for every command. Importing this does not import torch."""
