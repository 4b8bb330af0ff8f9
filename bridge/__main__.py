"""`python -m bridge` is `kaldi-bridge`."""

from bridge.cli.main import main

main()
