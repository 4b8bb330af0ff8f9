"""Run Kaldi and ONNX acoustic models through onnxruntime, inside Kaldi's own decode scripts.

The Python API is in `bridge.api`. Nothing is imported here, so that each command loads only what it uses.
"""

__version__ = "0.3.0"
