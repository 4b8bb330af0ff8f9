"""The lattice-generating beam search, compiled by numba. docs/search.md describes the design."""
