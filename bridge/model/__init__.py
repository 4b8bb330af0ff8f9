"""What a model is: its files and identity, how to call it, and the onnxruntime session that runs it."""
