"""Lattices: their determinisation, their files, and the words, times and alternatives in them."""
