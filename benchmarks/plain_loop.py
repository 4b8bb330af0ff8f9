"""What a user would write without kaldi-bridge: plain_loop.py MODEL.onnx DEVICE FEATS.scp > posteriors.ark"""

import sys

import onnxruntime

from bridge.api import open_writer, read_matrices

model, device, scp = sys.argv[1:]
providers: list[object] = ["CPUExecutionProvider"]
if device != "cpu":
    onnxruntime.preload_dlls()
    providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": 0, "device_id": int(device.partition(":")[2] or 0)}))
session = onnxruntime.InferenceSession(model, providers=providers)
if len(session.get_providers()) < len(providers):
    sys.exit("onnxruntime fell back to the CPU")
with open_writer("ark:-") as write:
    for key, features in read_matrices(f"scp:{scp}"):
        write(key, session.run(["output"], {"input": features[None]})[0][0])
