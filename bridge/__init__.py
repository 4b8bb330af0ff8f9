"""Run Kaldi and ONNX acoustic models through onnxruntime, inside Kaldi's own decode scripts."""

__version__ = "0.1.0"
