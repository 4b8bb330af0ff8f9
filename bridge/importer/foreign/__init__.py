"""Work out how to call an ONNX model that was exported elsewhere.

Names, shapes and metadata come first (`declarations`), then trial runs (`probe`). What they leave open is an
error that names the option of `import` that settles it.
"""
