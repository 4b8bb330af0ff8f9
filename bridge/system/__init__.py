"""A speech recognition system: how its parts are found in folders, checked, loaded once and shared."""
