"""Export a Hugging Face CTC model to ONNX, with its tokens: export.py NAME MODEL.onnx TOKENS.txt"""

import sys
from pathlib import Path

import torch
import transformers

name, model_path, tokens_path = sys.argv[1:]
model = transformers.AutoModelForCTC.from_pretrained(name).eval()
torch.onnx.export(
    model,
    (torch.randn(2, 16000),),
    model_path,
    input_names=["input_values"],
    output_names=["logits"],
    dynamic_shapes=({0: "batch", 1: "samples"},),
    verbose=False,
)
vocabulary = transformers.AutoTokenizer.from_pretrained(name).get_vocab()
Path(tokens_path).write_text("".join(f"{token} {column}\n" for token, column in vocabulary.items()))
