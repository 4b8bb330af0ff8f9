"""Find the features and the i-vector extractor that a model's folder records."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from bridge.errors import InputError, error_context
from bridge.features.ivector import IvectorExtractor
from bridge.features.options import FbankOptions, IvectorOptions, MfccOptions
from bridge.features.pitch import Pitch
from bridge.features.spectrum import KaldiSpectrum, Spectrum
from bridge.features.toolkits import toolkit_spectrum
from bridge.kaldi.objects import Array
from bridge.kaldi.options import read_config
from bridge.kaldi.text import read_lines, read_number
from bridge.model.description import Description
from bridge.model.folder import ModelFolder

_KINDS: dict[str, type[MfccOptions | FbankOptions]] = {"mfcc": MfccOptions, "fbank": FbankOptions}
_EXTRACTOR_FILES = {
    "splice_config": ("splice.conf", "splice_opts"),
    "cmvn_config": ("online_cmvn.conf",),
    "lda_matrix": ("final.mat",),
    "global_cmvn_stats": ("global_cmvn.stats",),
    "diag_ubm": ("final.dubm",),
    "ivector_extractor": ("final.ie",),
}
# As in Vosk and in prepare_online_decoding.sh.
_MAX_COUNT = 100.0


@dataclass(frozen=True)
class FeatureOverrides:
    """What the user says of a model's features. None leaves it to the model's folder."""

    mfcc_config: Path | None = None
    fbank_config: Path | None = None
    ivector_extractor: Path | None = None
    dither: float | None = None

    @property
    def given(self) -> dict[str, object]:
        """The fields that are set, with absolute paths."""
        values = {field.name: getattr(self, field.name) for field in fields(FeatureOverrides)}
        return {name: v.absolute() if isinstance(v, Path) else v for name, v in values.items() if v is not None}


@dataclass(frozen=True)
class FrontEnd:
    """How a model's features are made, before CMVN and deltas."""

    spectrum: Spectrum
    pitch: Pitch | None = None
    files: tuple[Path, ...] = ()
    """The configs that it was read from."""

    @property
    def dim(self) -> int:
        """The columns of its features."""
        return self.spectrum.dim + (self.pitch.dim if self.pitch else 0)

    def compute(self, samples: Array) -> Array:
        """[frames, dim] float32, of samples between -1 and 1 at the spectrum's rate."""
        features = self.spectrum.compute(samples)
        return self.pitch.append(features, samples) if self.pitch else features


def find_front_end(folder: ModelFolder, overrides: FeatureOverrides, description: Description | None) -> FrontEnd:
    """The features that the user names, else the exported model's own, else those that the folder records."""
    if description and description.toolkit and not (overrides.mfcc_config or overrides.fbank_config):
        return FrontEnd(toolkit_spectrum(description.toolkit, description.input_dim))
    kind, config = _spectrum_config(folder, overrides)
    options = read_config(_KINDS[kind], config) if config else _KINDS[kind]()
    with error_context(str(config or folder.path)):
        spectrum = KaldiSpectrum(options if overrides.dither is None else replace(options, dither=overrides.dither))
    settings = folder.settings
    pitch_config = folder.file("pitch.conf", "conf/pitch.conf")
    if settings.add_pitch and settings.online_pitch_config:
        pitch_config = folder.locate(settings.online_pitch_config)
    pitch = Pitch(pitch_config, spectrum.rate) if pitch_config or settings.add_pitch else None
    return FrontEnd(spectrum, pitch, tuple(filter(None, [config, pitch_config])))


def _spectrum_config(folder: ModelFolder, overrides: FeatureOverrides) -> tuple[str, Path | None]:
    """The kind of features, and their config unless they are to have Kaldi's defaults."""
    for kind in _KINDS:
        if config := getattr(overrides, f"{kind}_config"):
            return kind, config
    settings = folder.settings
    if kind := settings.feature_type or ("mfcc" if settings.mfcc_config else ""):
        if kind not in _KINDS:
            raise InputError(f"{folder.path} needs {kind} features: only {' and '.join(_KINDS)} can be computed")
        name = getattr(settings, f"{kind}_config")
        return kind, folder.locate(name) if name else None
    for kind in _KINDS:
        if config := folder.file(*(f"{at}{kind}{size}.conf" for size in ("_hires", "") for at in ("", "conf/"))):
            return kind, config
    raise InputError(
        f"{folder.path} has no mfcc.conf or fbank.conf, so the model's features are unknown: give its recipe's "
        "--mfcc-config or --fbank-config, or for an exported model see `import --features`"
    )


def find_extractor(folder: ModelFolder, overrides: FeatureOverrides) -> IvectorOptions | None:
    """The i-vector extractor that the user names, else the folder's, else the one that has its final.ie.id."""
    if not overrides.ivector_extractor and (name := folder.settings.ivector_extraction_config):
        options = read_config(IvectorOptions, config := folder.locate(name))
        if missing := [name for name in _EXTRACTOR_FILES if not getattr(options, name)]:
            raise InputError(f"{config}: expected --{missing[0].replace('_', '-')}")
        paths = {name: str(folder.locate(getattr(options, name))) for name in _EXTRACTOR_FILES}
        return replace(options, **paths)  # type: ignore[arg-type]
    if not (path := overrides.ivector_extractor or folder.file("ivector", "ivector_extractor") or _by_id(folder)):
        return None
    home, paths = replace(folder, path=path), {}
    for name, files in _EXTRACTOR_FILES.items():
        if not (found := home.file(*files)):
            raise InputError(f"{path}: expected {files[0]}, which is part of an i-vector extractor")
        paths[name] = str(found)
    options = IvectorOptions(max_count=_MAX_COUNT, online_cmvn_iextractor=bool(home.file("online_cmvn_iextractor")))
    if period := home.file("ivector_period"):
        options.ivector_period = read_number(period, int)
    return replace(options, **paths)  # type: ignore[arg-type]


def extractor_files(options: IvectorOptions) -> list[Path]:
    """The files that an extractor is read from."""
    return [Path(getattr(options, name)) for name in _EXTRACTOR_FILES]


def load_extractor(folder: ModelFolder, overrides: FeatureOverrides, front_end: FrontEnd) -> IvectorExtractor:
    """The extractor that `find_extractor` finds, which must fit the features."""
    if not (options := find_extractor(folder, overrides)):
        raise InputError(f"{folder.path} has no ivector/final.ie: name the model's extractor with --ivector-extractor")
    extractor = IvectorExtractor(options)
    if extractor.input_dim not in (front_end.spectrum.dim, front_end.dim):
        raise InputError(
            f"{options.global_cmvn_stats} is for features of {extractor.input_dim} columns, not {front_end.dim}"
        )
    return extractor


def _by_id(folder: ModelFolder) -> Path | None:
    """A recipe keeps its extractor in a folder such as exp/nnet3/extractor, and its id with each model."""
    if not (own := folder.file("final.ie.id")):
        return None
    patterns = (f"{up}extractor*/final.ie.id" for up in ("../", "../*/", "../../*/"))
    candidates = (path for pattern in patterns for path in sorted(folder.path.glob(pattern)))
    return next((path.parent for path in candidates if read_lines(path) == read_lines(own)), None)
