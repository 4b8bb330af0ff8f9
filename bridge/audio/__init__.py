"""Audio as users have it, in files, tables, arrays and live streams, brought to the samples that a model takes."""
