"""The gRPC client, with its choice among servers and its failover. It imports neither onnx nor onnxruntime."""
