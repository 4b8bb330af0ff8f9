"""Find the features and the i-vector extractor that a model's folder records."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path

from bridge.arrays import Array
from bridge.errors import InputError, UnknownSettingError, error_context
from bridge.features.ivector import IvectorExtractor
from bridge.features.options import SPECTRA, IvectorOptions
from bridge.features.pitch import Pitch
from bridge.features.spectrum import KaldiSpectrum, Spectrum
from bridge.features.toolkits import toolkit_spectrum
from bridge.kaldi.options import flag_of, read_config
from bridge.kaldi.text import read_lines, read_number
from bridge.model.description import Description
from bridge.model.folder import ModelFolder, find_named
from bridge.model.layout import VOSK, VOSK_FLAT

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
# A frame's log energy lies between 0 and 28, and that of speech averages over 10. C0 is several times as large.
_QUIETEST_ENERGY, _LOUDEST_ENERGY, _MOST_ENERGY_DEVIATION = 10.0, 28.0, 8.0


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
    channel: int | None = None
    """The one to take of a recording that has several, if the config names one."""
    least_seconds: float = 0.0
    """A table's recordings that are shorter are passed over."""

    @property
    def dim(self) -> int:
        """The columns of its features."""
        return self.spectrum.dim + (self.pitch.dim if self.pitch else 0)

    def check_statistics(self, stats: Array, source: str | Path) -> None:
        """Refuse the features if the model's global CMVN statistics are plainly those of others."""
        mean, square = stats[:, 0] / stats[0, -1]
        self.check_first_column(float(mean), abs(square - mean**2) ** 0.5, source)

    def check_first_column(self, mean: float | None, deviation: float, source: str | Path) -> None:
        """Refuse MFCCs that begin with the log energy for a model that was trained on C0, or the other way round.

        A config that is empty, or another model's, often differs in just that, and so passes every check of sizes.
        """
        if (has_energy := self.spectrum.starts_with_energy) is None:
            return
        shows_c0 = deviation > _MOST_ENERGY_DEVIATION or (mean or 0) > _LOUDEST_ENERGY
        shows_energy = not shows_c0 and (mean or 0) > _QUIETEST_ENERGY
        if shows_c0 if has_energy else shows_energy:
            raise InputError(
                f"{self.files[0] if self.files else 'the default config'} gives MFCCs with --use-energy="
                f"{str(has_energy).lower()}, but {source} shows that the model was trained on others: "
                "expected the config of its recipe"
            )

    def compute(self, samples: Array) -> Array:
        """[frames, dim] float32, of samples between -1 and 1 at the spectrum's rate."""
        features = self.spectrum.compute(samples)
        return self.pitch.append(features, samples) if self.pitch else features


def find_front_end(folder: ModelFolder, overrides: FeatureOverrides, description: Description | None) -> FrontEnd:
    """The features that the user names, else the exported model's own, else those that the folder records."""
    if description and description.toolkit and not (overrides.mfcc_config or overrides.fbank_config):
        return FrontEnd(toolkit_spectrum(description.toolkit, description.input_dim))
    kind, config = _spectrum_config(folder, overrides)
    options = read_config(SPECTRA[kind], config) if config else SPECTRA[kind]()
    with error_context(str(config or folder.path)):
        spectrum = KaldiSpectrum(options if overrides.dither is None else replace(options, dither=overrides.dither))
    settings = folder.settings
    pitch_config = folder.file(*folder.layout.pitch)
    if settings.add_pitch and settings.online_pitch_config:
        pitch_config = folder.locate(settings.online_pitch_config)
    pitch = Pitch(pitch_config, spectrum.rate) if pitch_config or settings.add_pitch else None
    files = tuple(filter(None, [config, pitch_config]))
    return FrontEnd(spectrum, pitch, files, options.channel if options.channel >= 0 else None, options.min_duration)


def _spectrum_config(folder: ModelFolder, overrides: FeatureOverrides) -> tuple[str, Path | None]:
    """The kind of features, and their config unless they are to have Kaldi's defaults."""
    for kind in SPECTRA:
        if config := getattr(overrides, f"{kind}_config"):
            return kind, config
    settings = folder.settings
    if kind := settings.feature_type or ("mfcc" if settings.mfcc_config else ""):
        if kind not in SPECTRA:
            raise UnknownSettingError(
                f"{folder.path} needs {kind} features: only {' and '.join(SPECTRA)} can be computed"
            )
        name = getattr(settings, f"{kind}_config")
        return kind, folder.locate(name) if name else None
    for kind in SPECTRA:
        if config := folder.file(*(name.format(kind) for name in folder.layout.spectra)):
            return kind, config
    raise folder.lacks(
        "has no mfcc.conf or fbank.conf, so the model's features are unknown: give its recipe's "
        "--mfcc-config or --fbank-config, or for an exported model see `import --features`"
    )


def find_extractor(folder: ModelFolder, overrides: FeatureOverrides) -> IvectorOptions | None:
    """The i-vector extractor that the user names, else the folder's, else the one that has its final.ie.id."""
    if path := overrides.ivector_extractor:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        return _extractor_in(path, as_vosk=False) if path.is_dir() else _configured(path, _near(path, folder))
    if name := folder.settings.ivector_extraction_config:
        return _configured(folder.locate(name), folder.locate)
    if not (path := folder.file(*folder.layout.extractors) or _by_id(folder)):
        return None
    is_vosk = folder.layout in (VOSK, VOSK_FLAT)
    return _extractor_in(path, as_vosk=is_vosk) if path.is_dir() else _configured(path, folder.locate)


def _configured(config: Path, locate: Callable[[str], Path]) -> IvectorOptions:
    """The extractor in a config such as ivector_extractor.conf."""
    options = read_config(IvectorOptions, config)
    if missing := [name for name in _EXTRACTOR_FILES if not getattr(options, name)]:
        raise InputError(f"{config}: expected {flag_of(missing[0])}")
    paths = {name: str(locate(getattr(options, name))) for name in _EXTRACTOR_FILES}
    return replace(options, **paths)  # type: ignore[arg-type]


def _near(config: Path, folder: ModelFolder) -> Callable[[str], Path]:
    """How to find the files of a config that the user names: as Kaldi would, else around it, else in the model's."""
    around = list(config.absolute().parents[:4])
    return lambda name: (
        Path(name).absolute() if os.path.isfile(name) else find_named(name, around) or folder.locate(name)
    )


def _extractor_in(path: Path, *, as_vosk: bool) -> IvectorOptions:
    """The extractor in a folder. Vosk reads no file of it but those that every extractor has."""
    paths = {}
    for name, files in _EXTRACTOR_FILES.items():
        candidates = [path / file for file in files]
        if name.endswith("_config") and not as_vosk:  # a recipe keeps copies of these, and Zamia's models only those
            places = ("../ivectors*/conf/", "../conf/", "../../conf/", "../../../conf/")
            candidates += [found for place in places for found in sorted(path.glob(place + files[0]))]
        if not (chosen := next(filter(Path.exists, candidates), None)):
            raise InputError(f"{path}: expected {files[0]}, which is part of an i-vector extractor")
        paths[name] = str(chosen)
    options = replace(IvectorOptions(max_count=_MAX_COUNT), **paths)  # type: ignore[arg-type]
    if not as_vosk:
        options.online_cmvn_iextractor = (path / "online_cmvn_iextractor").exists()
        if (path / "ivector_period").exists():
            options.ivector_period = read_number(path / "ivector_period", int)
    return options


def extractor_files(options: IvectorOptions) -> list[Path]:
    """The files that an extractor is read from."""
    return [Path(getattr(options, name)) for name in _EXTRACTOR_FILES]


def load_extractor(folder: ModelFolder, overrides: FeatureOverrides, front_end: FrontEnd) -> IvectorExtractor:
    """The extractor that `find_extractor` finds, which must fit the features."""
    if not (options := find_extractor(folder, overrides)):
        raise folder.lacks("has no ivector/final.ie: name the model's extractor with --ivector-extractor")
    extractor = IvectorExtractor(options)
    if extractor.input_dim not in (front_end.spectrum.dim, front_end.dim):
        raise InputError(
            f"{options.global_cmvn_stats} is for features of {extractor.input_dim} columns, not {front_end.dim}"
        )
    front_end.check_statistics(extractor.global_stats, options.global_cmvn_stats)
    return extractor


def _by_id(folder: ModelFolder) -> Path | None:
    """A recipe keeps its extractor in a folder such as exp/nnet3/extractor, and its id with each model."""
    if not (own := folder.recipe_file("final.ie.id")):
        return None
    patterns = (f"{up}extractor*/final.ie.id" for up in ("../", "../*/", "../../*/"))
    candidates = (path for pattern in patterns for path in sorted(folder.path.glob(pattern)))
    return next((path.parent for path in candidates if read_lines(path) == read_lines(own)), None)
