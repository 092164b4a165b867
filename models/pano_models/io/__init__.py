"""Images and videos, in and out: finding inputs, reading ahead, and guarding results."""
