"""Pure array steps."""
