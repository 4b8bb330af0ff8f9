"""Turn Kaldi networks and exported models into ONNX files of one form."""
