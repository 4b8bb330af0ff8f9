"""Words with their times, and their formats. A client and a server share these."""
