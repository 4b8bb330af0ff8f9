"""The gRPC service: generated stubs, array codec, client and server."""
