"""Kaldi's nnet1 networks and feature transforms."""
