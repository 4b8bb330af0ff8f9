"""Refuse options and utterances that do not fit a model, before any work is queued."""

import math

from bridge.errors import InputError
from bridge.forward.request import Matrix, Options, Utterance
from bridge.model.description import Description


def is_finite(matrix: Matrix) -> bool:
    """Whether every value is finite, found without a temporary array."""
    return math.isfinite(matrix.min()) and math.isfinite(matrix.max())


def check_priors(options: Options, output_dim: int) -> None:
    """Refuse priors whose number is not the model's `output_dim`, unless that is 0 for not known yet."""
    if options.log_priors is not None and output_dim not in (0, len(options.log_priors)):
        raise InputError(
            f"the priors (class frame counts) have {len(options.log_priors)} entries, "
            f"but the model has {output_dim} outputs"
        )


def check_utterance(utterance: Utterance, options: Options, description: Description, model: str) -> None:
    """Refuse an utterance that the model cannot take. `model` is its name, for messages."""
    features, ivectors = utterance.features, utterance.ivectors
    if not features.size:
        raise InputError("it is empty: expected at least one frame")
    if utterance.sample_rate != description.sample_rate:
        given, taken = (
            f"audio at {r} Hz" if r else "features" for r in (utterance.sample_rate, description.sample_rate)
        )
        raise InputError(f"it is {given}, but {model} takes {taken}")
    if description.input_dim not in (0, features.shape[1]):
        raise InputError(f"the features have {features.shape[1]} columns, but {model} takes {description.input_dim}")
    if not is_finite(features):
        raise InputError("NaN or inf found in features")
    ivector_dim = description.ivector_dim
    if (given_dim := 0 if ivectors is None else ivectors.shape[1]) != ivector_dim:
        raise InputError(f"its i-vector has {given_dim} dimensions, but {model} takes {ivector_dim}")
    if ivectors is not None and ivector_dim:
        if not len(ivectors) or (len(ivectors) > 1 and not options.online_ivector_period):
            raise InputError(f"it has {len(ivectors)} i-vectors: expected one, or an --online-ivector-period")
        if not is_finite(ivectors):
            raise InputError("NaN or inf found in its i-vector")
