"""Kaldi networks to ONNX, edits to ONNX graphs, and the cache of the results."""
