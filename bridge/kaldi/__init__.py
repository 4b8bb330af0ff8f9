"""Kaldi's formats and conventions: options, specifiers, streams, objects, tables."""
