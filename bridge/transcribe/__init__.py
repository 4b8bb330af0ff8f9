"""Many audio files at once, for `transcribe`: their keys, their progress and their result files."""
