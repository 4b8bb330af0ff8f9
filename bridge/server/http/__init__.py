"""A server's HTTP port: vosk-server's WebSocket protocol, OpenAI's transcription API, and a page to try them."""
