"""The commands that stand in for Kaldi's programs."""

from pathlib import Path

SHIMS = Path(__file__).parent / "shims"
"""The folder that `kaldi-bridge env` puts first on PATH."""
