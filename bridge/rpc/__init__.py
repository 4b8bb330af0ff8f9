"""What the server and the client share: messages, addresses, credentials and shared memory."""
