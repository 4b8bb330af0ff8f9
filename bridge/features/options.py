"""The options of Kaldi's front end, under Kaldi's names and with its defaults."""

from dataclasses import dataclass

from bridge.kaldi.options import StandardOptions, option


@dataclass
class SpectrumOptions(StandardOptions):
    """What compute-mfcc-feats and compute-fbank-feats share."""

    # Audio at any rate is resampled.
    IGNORED = ("allow-downsample", "allow-upsample", "max-feature-vectors", "debug-mel", "output-format")

    sample_frequency: float = option(16000.0, "The rate of the audio that the model was trained on, in Hz")
    frame_length: float = option(25.0, "In milliseconds")
    frame_shift: float = option(10.0, "In milliseconds")
    snip_edges: bool = option(True, "Keep only the frames that lie wholly within the audio")
    dither: float = option(1.0, "The deviation of the noise that is added, in 16-bit steps")
    remove_dc_offset: bool = option(True, "Subtract each frame's mean")
    preemphasis_coefficient: float = option(0.97, "The share of each sample that is taken from the next")
    window_type: str = option("povey", "hamming, hanning, povey, rectangular, sine or blackman")
    blackman_coeff: float = option(0.42, "The constant term of the Blackman window")
    round_to_power_of_two: bool = option(True, "Pad each frame to a power of two")
    num_mel_bins: int = option(23, "Triangular filters")
    low_freq: float = option(20.0, "Where the first filter begins, in Hz")
    high_freq: float = option(0.0, "Where the last ends; if not above 0, relative to half the rate")
    vtln_warp: float = option(1.0, "The factor of vocal tract length normalisation")
    vtln_low: float = option(100.0, "The warp's lower bend, in Hz")
    vtln_high: float = option(-500.0, "Its upper bend; if negative, relative to half the rate")
    energy_floor: float = option(0.0, "The least energy")
    raw_energy: bool = option(True, "Measure the energy before pre-emphasis and the window")
    htk_compat: bool = option(False, "Put the energy or C0 last")
    subtract_mean: bool = option(False, "Subtract each utterance's mean")
    use_energy: bool = option(False, "Include the log energy")
    channel: int = option(-1, "The channel to take, from 0; -1 if there should be only one")
    min_duration: float = option(0.0, "Pass over recordings of fewer seconds")


@dataclass
class FbankOptions(SpectrumOptions):
    """The options of compute-fbank-feats."""

    use_log_fbank: bool = option(True, "Take logarithms")
    use_power: bool = option(True, "Sum powers, not magnitudes")


@dataclass
class MfccOptions(SpectrumOptions):
    """The options of compute-mfcc-feats."""

    use_energy: bool = option(True, "Put the log energy in the place of C0")
    num_ceps: int = option(13, "Cepstra, with C0")
    cepstral_lifter: float = option(22.0, "Scales up the higher cepstra")


@dataclass
class CmvnOptions(StandardOptions):
    """The options of apply-cmvn and apply-cmvn-online."""

    norm_means: bool = option(True, "Subtract the mean")
    norm_vars: bool = option(False, "Divide by the deviation")
    skip_dims: str = option("", "Columns to leave alone, such as 13:14:15")
    cmn_window: int = option(600, "Online: the frames that the statistics span")
    speaker_frames: int = option(600, "Online: the most of those that may come from the speaker's earlier utterances")
    global_frames: int = option(200, "Online: the most that may come from the global statistics")


@dataclass
class DeltaOptions(StandardOptions):
    """The options of add-deltas."""

    delta_order: int = option(2, "The highest derivative")
    delta_window: int = option(2, "The frames on each side that a derivative spans")
    truncate: int = option(0, "If not 0, use only this many columns")


@dataclass
class SpliceOptions(StandardOptions):
    """The options of splice-feats."""

    left_context: int = option(4, "Frames before")
    right_context: int = option(4, "Frames after")


@dataclass
class IvectorOptions(StandardOptions):
    """The options of ivector-extract-online2."""

    IGNORED = ("greedy-ivector-extractor",)

    splice_config: str = option("", "The options of splicing")
    cmvn_config: str = option("", "The options of online CMVN")
    lda_matrix: str = option("", "The transform of spliced frames")
    global_cmvn_stats: str = option("", "The statistics that online CMVN starts from")
    diag_ubm: str = option("", "The mixture of Gaussians")
    ivector_extractor: str = option("", "Each Gaussian's projection")
    ivector_period: int = option(10, "Frames for each i-vector")
    num_gselect: int = option(5, "The most Gaussians for a frame")
    min_post: float = option(0.025, "The least posterior of one")
    posterior_scale: float = option(0.1, "What a frame counts for")
    max_count: float = option(0.0, "If not 0, the count beyond which the prior grows with the data")
    max_remembered_frames: float = option(1000.0, "What a speaker's earlier utterances count for, at most")
    use_most_recent_ivector: bool = option(True, "In the online decoder, it changes not only once a period")
    online_cmvn_iextractor: bool = option(False, "The statistics, and not only the posteriors, use normalised frames")


SPECTRA: dict[str, type[MfccOptions | FbankOptions]] = {"mfcc": MfccOptions, "fbank": FbankOptions}
"""The options for each of Kaldi's feature types that can be computed."""
