"""From a module to the vehicle: ONNX files, TensorRT engines, and Caffe files for the DRIVE PX2."""

from pano_kernels.extras import requires_extra

with requires_extra("export", "export"):
    from pano_kernels.export.caffe import to_caffe
    from pano_kernels.export.onnx.session import Session
    from pano_kernels.export.onnx.validation import check_onnx
    from pano_kernels.export.onnx.writer import to_onnx
    from pano_kernels.export.stitch_file import write_stitch_file
    from pano_kernels.export.tensorrt.builder import build_engine
    from pano_kernels.export.tensorrt.engine import Engine

__all__ = [
    "Engine",
    "Session",
    "build_engine",
    "check_onnx",
    "to_caffe",
    "to_onnx",
    "write_stitch_file",
]
