"""Read the file of --class-frame-counts."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bridge.frames.priors import DISABLED, log_priors
from bridge.kaldi.objects import open_object

log = logging.getLogger(__name__)

PRIOR_FLOOR = 1e-10


def read_log_priors(
    rxfilename: str | Path | None, scale: float = 1.0, floor: float = PRIOR_FLOOR
) -> NDArray[np.float32] | None:
    """The scaled log-priors of a vector of pdf counts; None if no file is named."""
    if not rxfilename:
        return None
    log.info("Computing pdf-priors from : %s", rxfilename)
    with open_object(rxfilename) as reader:
        priors = log_priors(reader.array(1), floor)
    log.info("Floored %d pdf-priors (hard-set to %g, which disables them)", (priors == DISABLED).sum(), DISABLED)
    return np.float32(scale) * priors
