"""Written by `make protos`."""
