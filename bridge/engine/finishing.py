"""The steps after the network."""

import logging

import numpy as np

from bridge.engine.request import Matrix, Options
from bridge.errors import InputError
from bridge.model.description import Description

log = logging.getLogger(__name__)

# Kaldi adds this before a log.
_TINY = np.float32(1e-20)


def check_options(options: Options, description: Description) -> None:
    """Refuse options that do not fit the model."""
    if options.log_priors is not None and len(options.log_priors) != description.output_dim:
        raise InputError(
            f"the priors (class frame counts) have {len(options.log_priors)} entries, "
            f"but the model has {description.output_dim} outputs"
        )


def choose_output(options: Options, description: Description) -> str:
    """The graph output that `finish` starts from."""
    signature = description.signature
    return signature.logits if options.no_softmax and signature.logits else signature.output


def finish(key: str, output: Matrix, options: Options, description: Description) -> Matrix:
    """Apply the log and priors to `output`, in place."""
    # A softmax that is spelled out in other operators cannot be skipped; its log decodes the same.
    is_softmax_stuck = description.output_kind == "probabilities" and not description.signature.logits
    with np.errstate(all="ignore"):
        if options.apply_log or (options.no_softmax and is_softmax_stuck):
            if output.min() < 0 or output.max() > 1:
                log.warning("Applying 'log()' to data which don't seem to be probabilities, %s", key)
            np.log(np.add(output, _TINY, out=output), out=output)
        if options.log_priors is not None:
            output -= options.log_priors
    if not is_finite(output):
        raise InputError("NaN or inf found in the output")
    return output


def is_finite(matrix: Matrix) -> bool:
    """Whether every value is, found without a temporary array."""
    return bool(np.isfinite(matrix.min()) and np.isfinite(matrix.max()))
