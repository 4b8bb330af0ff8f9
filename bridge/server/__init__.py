"""The gRPC server: its lifecycle, calls, access, admission and metrics."""
