"""The options of the commands that stand in for Kaldi's programs."""

from dataclasses import dataclass
from typing import Any, ClassVar

from bridge.errors import InputError
from bridge.forward.request import Options
from bridge.kaldi.options import StandardOptions, option
from bridge.model.priors import PRIOR_FLOOR
from bridge.rpc.address import ENVIRONMENT_VARIABLE
from bridge.search.options import SEARCH_HELP, SearchOptions

BATCH_FRAMES_HELP = "Batch up to this many padded frames, even where batching does not pay"
USE_GPU_HELP = "yes|no|optional|wait; with a server, the server's device decides"


@dataclass
class NetworkOptions(StandardOptions):
    """The options of every command that runs a network."""

    use_gpu: str = option("no", USE_GPU_HELP)
    server: str | None = option(None, f"unix:PATH or HOST:PORT; if not given, ${ENVIRONMENT_VARIABLE}", ours=True)
    threads: int = option(1, "Threads for inference in this process; 0 for every usable core", ours=True)
    batch_frames: int = option(0, BATCH_FRAMES_HELP, ours=True)
    pool: str = option("", "max|average|sum|sqrt-n|first|last, over time, before any log and priors", ours=True)
    pool_stride: int = option(0, "Frames to pool into each row; 0 for one row an utterance", ours=True)
    segments: str = option("", "For a waveform model: a segments file that cuts up the recordings", ours=True)
    resample: bool = option(False, "For a waveform model: bring recordings to its rate", ours=True)
    greedy_path: str = option("", "A file for each frame's best column, as `key id id ...` lines", ours=True)
    precision: str = option(
        "", "float32|tf32|fp16|int8; else $KALDI_BRIDGE_PRECISION, the server's or float32", ours=True
    )
    profile: bool = option(False, "Log where the time went", ours=True)
    server_wait: float = option(
        -1.0, "Seconds to wait for a server; if negative, $KALDI_BRIDGE_SERVER_WAIT or 30", ours=True
    )
    shared_memory: bool = option(True, "Take results from a server on this host through shared memory", ours=True)
    tls_ca: str = option("", "The certificate to trust; if not given, $KALDI_BRIDGE_TLS_CA", ours=True)
    token_file: str = option("", "The server's token; if not given, $KALDI_BRIDGE_TOKEN_FILE", ours=True)
    insecure: bool = option(False, "Reach a server on another host without TLS", ours=True)

    def forward_options(self, **others: Any) -> Options:
        """The forward pass's options: those of the same name here, and `others`."""
        given = {name: value for name, value in vars(self).items() if name in Options.__dataclass_fields__}
        given.update(others, pool=self.pool or None)
        return Options(**given)


@dataclass
class NnetForwardOptions(NetworkOptions):
    """The options of nnet-forward."""

    feature_transform: str = option("", "Feature transform in front of the network (in nnet1 format)")
    no_softmax: bool = option(False, "Skip the final softmax, if there is one; this decodes as its log does")
    apply_log: bool = option(False, "Take the log of the output")
    class_frame_counts: str = option("", "Vector of pdf counts, whose log-priors are subtracted")
    prior_scale: float = option(1.0, "Scale on the log-priors")
    prior_floor: float = option(PRIOR_FLOOR, "A pdf whose prior is under this is disabled")


@dataclass
class Nnet3Options(NetworkOptions):
    """The options that nnet3-compute and nnet3-latgen-faster share."""

    IGNORED: ClassVar[tuple[str, ...]] = (
        *("optimization.*", "computation.debug", "debug-computation", "cuda-*"),
        *("minibatch-size", "edge-minibatch-size", "partial-minibatch-factor", "ensure-exact-final-context"),
    )

    frame_subsampling_factor: int = option(1, "Give every this-many-th frame; 3 for most chain models")
    frames_per_chunk: int = option(50, "Input frames in a chunk; matters with recurrence or online i-vectors")
    extra_left_context: int = option(0, "Frames of context beyond what the network needs, for recurrences")
    extra_right_context: int = option(0, "The same on the right, for backward recurrences")
    extra_left_context_initial: int = option(-1, "If 0 or more, --extra-left-context for the first chunk")
    extra_right_context_final: int = option(-1, "If 0 or more, --extra-right-context for the last chunk")
    ivectors: str = option("", "Rspecifier of one i-vector for each utterance or, with --utt2spk, speaker")
    utt2spk: str = option("", "Rspecifier of each utterance's speaker, for --ivectors")
    online_ivectors: str = option("", "Rspecifier of i-vectors estimated online, as matrices")
    online_ivector_period: int = option(0, "Frames for each row of --online-ivectors")
    looped: bool = option(False, "Faster: change online i-vectors as Kaldi's looped decoder does", ours=True)

    def forward_options(self, **others: Any) -> Options:
        """The forward pass's options, once those for i-vectors and subsampling have been checked."""
        if self.ivectors and self.online_ivectors:
            raise InputError("expected --ivectors or --online-ivectors, not both")
        if self.online_ivectors and self.online_ivector_period < 1:
            raise InputError("--online-ivectors needs --online-ivector-period")
        if (factor := self.frame_subsampling_factor) < 1:
            raise InputError(f"Invalid option --frame-subsampling-factor={factor}: expected 1 or more")
        period = self.online_ivector_period if self.online_ivectors else 0
        return super().forward_options(online_ivector_period=period, **others)


@dataclass
class Nnet3ComputeOptions(Nnet3Options):
    """The options of nnet3-compute."""

    use_gpu: str = option("optional", USE_GPU_HELP)
    use_priors: bool = option(False, "Subtract the logs of the priors stored in a .mdl file")
    acoustic_scale: float = option(1.0, "Scale on the output, after the priors")
    apply_exp: bool = option(False, "Apply exp to the output, last")


@dataclass
class DecoderOptions(SearchOptions, StandardOptions):
    """The options of latgen-faster-mapped-parallel."""

    word_symbol_table: str = option("", "Symbol table, for logging each transcript")
    num_threads: int = option(1, "Decoding threads")
    num_threads_total: int = option(0, "Utterances being decoded or waiting to be written; 0 for --num-threads + 20")
    search: str = option("", SEARCH_HELP, ours=True)


@dataclass
class Nnet3SearchOptions(Nnet3Options):
    """The options of every command that searches a network's scores."""

    transition_model: str = option("", "A .mdl file; needed if the model is not one", ours=True)
    feature_transform: str = option("", "As for nnet-forward", ours=True)
    class_frame_counts: str = option("", "As for nnet-forward", ours=True)


@dataclass
class LatgenOptions(Nnet3SearchOptions, DecoderOptions):
    """The options of nnet3-latgen-faster."""

    use_gpu: str = option("no", USE_GPU_HELP, ours=True)


@dataclass
class BatchLatgenOptions(LatgenOptions):
    """The options of nnet3-latgen-faster-batch, which takes a GPU if there is one."""

    use_gpu: str = option("optional", USE_GPU_HELP)


@dataclass
class LoopedLatgenOptions(LatgenOptions):
    """The options of nnet3-latgen-faster-looped, whose network keeps its state from chunk to chunk."""

    frames_per_chunk: int = option(24, "Input frames between the changes of online i-vectors")
    extra_left_context_initial: int = option(0, "Copies of the first frame that a recurrence starts with")

    def forward_options(self, **others: Any) -> Options:
        return super().forward_options(looped=True, keep_state=True, **others)
