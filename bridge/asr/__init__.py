"""Speech recognition in this process: what a system is made of, and audio to timed words with it."""
