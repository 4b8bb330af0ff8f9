"""The options of online2-wav-nnet3-latgen-faster, and the parts of a system that they name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bridge.dropin.options import LoopedLatgenOptions
from bridge.errors import InputError
from bridge.forward.request import Options
from bridge.kaldi.options import config_words, option


@dataclass
class Online2Options(LoopedLatgenOptions):
    """Those with a dot in their names are read by `prefixed_words`."""

    IGNORED = (*LoopedLatgenOptions.IGNORED, "endpoint.*", "ivector-silence-weighting.*", "num-threads-startup")

    allow_partial: bool = option(True, "Give a lattice even if no final state is reached", ours=True)
    online: bool = option(True, "If false, the i-vector knows the whole utterance from its start")
    chunk_length: float = option(0.18, "Seconds of audio that arrive at a time; 0 or less for all at once")
    do_endpointing: bool = option(False, "Stop at an utterance's first endpoint, by the --endpoint.* options")
    feature_type: str = option("mfcc", "mfcc or fbank; plp goes to Kaldi's program")
    mfcc_config: str = option("", "The options of MFCCs")
    fbank_config: str = option("", "The options of filterbanks")
    plp_config: str = option("", "The options of PLP features")
    add_pitch: bool = option(False, "Append pitch features; Kaldi's program does this")
    online_pitch_config: str = option("", "The options of pitch features")
    cmvn_config: str = option("", "The options of online CMVN on the network's input")
    global_cmvn_stats: str = option("", "The statistics that online CMVN starts from")
    ivector_extraction_config: str = option("", "The options and files of the i-vector extractor")

    def forward_options(self, **others: Any) -> Options:
        """The network gets an i-vector for every frame."""
        if self.ivectors or self.online_ivectors:
            raise InputError("expected --ivector-extraction-config, not a table of i-vectors")
        return replace(
            super().forward_options(**others), online_ivector_period=int(bool(self.ivector_extraction_config))
        )


def prefixed_words(argv: Sequence[str], prefix: str) -> list[str]:
    """The options `--PREFIX.NAME=VALUE` of a command's configs and then of its own words, as `--NAME=VALUE`."""
    configs = (Path(word.partition("=")[2]) for word in argv if word.startswith("--config="))
    words = [*(word for config in configs for word in config_words(config)), *argv]
    return [f"--{word[len(prefix) + 3 :]}" for word in words if word.replace("_", "-").startswith(f"--{prefix}.")]
