"""The networks, thin over pano_kernels, behind the interface of segmenter.py."""
