"""From a recording's samples to its words: the one stream behind files, live audio and decodes."""
