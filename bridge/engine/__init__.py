"""Runs utterances through models: pieces, batch planning, scheduling, and the steps after the network."""
