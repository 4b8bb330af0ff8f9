"""Decoding graphs, whole or composed with lookahead, laid out for the search."""
