"""A small compiler from nnet3 to ONNX.

reading -> lowering (descriptors, components) -> folding -> gaps -> timing -> emitting, on the nodes of `ir`.
"""
