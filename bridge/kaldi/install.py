"""Install conda-forge's Kaldi, without conda."""

import asyncio
import logging
import sys
from pathlib import Path

import rattler

from bridge.errors import BridgeError, InputError

log = logging.getLogger(__name__)

KALDI_VERSION = "5.5.1172"


def install_kaldi(folder: Path) -> None:
    """Put Kaldi's and OpenFst's programs in `folder`/bin. An interrupted install may be run again."""
    marker = folder / ".kaldi-bridge"
    # The installer removes packages that it was not asked for, so it must not meet a user's environment.
    if folder.exists() and any(folder.iterdir()) and not marker.exists():
        raise InputError(f"{folder}: expected a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    log.info("Installing Kaldi %s from conda-forge into %s", KALDI_VERSION, folder)
    try:
        asyncio.run(_install(folder.absolute()))
    except Exception as error:  # rattler's errors share no other base
        raise BridgeError(f"cannot install Kaldi: {error}") from None


async def _install(folder: Path) -> None:
    packages = await rattler.solve(
        ["conda-forge"], [f"kaldi =={KALDI_VERSION} cpu*"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, folder, show_progress=sys.stderr.isatty())
