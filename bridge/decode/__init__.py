"""Whole decodes: finding Kaldi, experiment and data folders, jobs, transcripts and scores."""
