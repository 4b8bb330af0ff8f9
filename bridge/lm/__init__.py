"""Language models that take the place of a graph's own: larger ones in its lattices, and lists of phrases."""
