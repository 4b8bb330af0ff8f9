"""A small compiler from nnet3 to ONNX.

reader -> lower (descriptors, components) -> fold -> undefined_frames -> timing -> emitter, on the nodes of `ir`.
"""
