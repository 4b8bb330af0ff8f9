"""What Hugging Face's preprocessor_config.json says of the waveform that an exported model takes."""

import json
from pathlib import Path
from typing import Any

from bridge.errors import InputError, error_context
from bridge.model.import_options import WAV2VEC2_RATE, ImportOptions

PREPROCESSOR = "preprocessor_config.json"
_LARGEST = 10**6


def waveform_options(export: Path) -> ImportOptions:
    """Where the settings beside an ONNX file, or above its folder `onnx`, depart from wav2vec2's usual ones.

    The usual ones are left unsaid, since options change a model's id.
    """
    folder = export.absolute().parent
    places = [folder, folder.parent] if folder.name == "onnx" else [folder]
    if not (path := next((place / PREPROCESSOR for place in places if (place / PREPROCESSOR).exists()), None)):
        return ImportOptions()
    with error_context(str(path)):
        try:
            settings = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"expected a JSON object: {error}") from None
        if "feature_size" not in settings or _count(settings, "feature_size") > 1:  # the model takes no waveform
            return ImportOptions()
        rate = _count(settings, "sampling_rate") if "sampling_rate" in settings else WAV2VEC2_RATE
        if not isinstance(normalizes := settings.get("do_normalize", True), bool):
            raise InputError(f"expected do_normalize to be true or false, found {json.dumps(normalizes)[:20]}")
    return ImportOptions(
        sample_rate=0 if rate == WAV2VEC2_RATE else rate, waveform_scale=None if normalizes else "unit"
    )


def _count(settings: dict[str, Any], name: str) -> int:
    if not isinstance(value := settings[name], int | float) or not 1 <= value < _LARGEST or value % 1:
        raise InputError(f"expected {name} to be a whole number above 0, found {json.dumps(value)[:20]}")
    return int(value)
