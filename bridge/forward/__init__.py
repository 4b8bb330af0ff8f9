"""The types of a forward pass, which the engine, the server and the client share."""
