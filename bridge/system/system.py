"""All that a recogniser loads once, and that its streams share."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from bridge import __version__
from bridge.arrays import Array
from bridge.ctc.greedy import Greedy
from bridge.errors import CannotStreamError, InputError, error_context
from bridge.features.front_end import FeatureOverrides
from bridge.forward.profile import Profile
from bridge.forward.request import Forwarder, Options, Utterance
from bridge.model.folder import ModelFolder
from bridge.model.priors import read_log_priors
from bridge.model.source import ModelSource, open_source
from bridge.system.decoders import GraphDecoder, greedy_decoder
from bridge.system.discovery import DecodeOverrides, chosen_file, find_model_setup, find_setup
from bridge.system.endpoints import Endpoints
from bridge.system.feature_pipeline import FeaturePipeline
from bridge.system.manifest import system_files
from bridge.system.setup import ModelSetup
from bridge.system.token_check import TokenCheck

if TYPE_CHECKING:  # a decode's job whose network is on a server needs no onnxruntime
    from bridge.engine.engine import EngineResources
    from bridge.engine.live_network import CarriedNetwork, WindowedNetwork

Load = Callable[[ModelSource, Options], Forwarder]
"""Gives a network, ready for those options."""


class LiveParts(NamedTuple):
    """What live streams need beyond what whole recordings do."""

    network: "CarriedNetwork | WindowedNetwork"
    decoder: GraphDecoder
    endpoints: Endpoints
    searching: threading.Semaphore
    """Held for each step's search, so that no more run at once than there are cores."""


class System:
    """A model's front end, network, graph and language models. Any number of threads may use it."""

    def __init__(
        self, folder: ModelFolder, source: ModelSource, overrides: DecodeOverrides, stack: ExitStack, load: Load
    ) -> None:
        """Load a system, until `stack` closes. `load` gives the network, once all else has been found in order."""
        self._source, self._overrides = source, overrides
        self.setup: ModelSetup
        self.decoder: GraphDecoder | Greedy
        if overrides.graph or folder.graph or source.origin != "onnx":
            self.setup = setup = find_setup(folder, source, overrides)
            self.features, self.decoder = FeaturePipeline(setup), GraphDecoder(setup, stack)
        else:
            self.setup = find_model_setup(folder, source, overrides)
            self.decoder, self.features = greedy_decoder(self.setup), FeaturePipeline(self.setup)
        self.token_check = TokenCheck.of(self.setup)
        if self.token_check:
            self.token_check.check_folder()
        self.options = Options(
            frame_subsampling_factor=self.setup.subsampling,
            use_priors=True,
            log_priors=read_log_priors(self.setup.counts),
            no_softmax=source.origin != "nnet3",
            **self.setup.chunks,  # type: ignore[arg-type]
        )
        self.frame_seconds = self.setup.seconds_a_frame(self.features.shift / self.features.rate)
        self.network = load(source, self.options)
        self.threads = self.network.threads
        self.searchers = ThreadPoolExecutor(self.threads, "search")
        """Whole segments are searched here, in the order in which they are given."""
        stack.callback(self.searchers.shutdown, cancel_futures=True)

    @classmethod
    def open(cls, model: Path, overrides: DecodeOverrides, load: "EngineResources | Load", stack: ExitStack) -> Self:
        """Load the model at `model`. Given resources, its network runs on a private engine, which `stack` closes."""
        folder = ModelFolder.find(model.absolute(), overrides.srcdir)
        transform = chosen_file(overrides.feature_transform, folder.transform)
        source = stack.enter_context(open_source(folder.network, transform))
        if callable(load):
            return cls(folder, source, overrides, stack, load)
        from bridge.engine.local_model import LocalModel

        # An exported model is too large for each core to hold a segment's activations.
        resources = replace(load, side_by_side=source.origin != "onnx")
        return cls(folder, source, overrides, stack, functools.partial(LocalModel.alone, resources, stack=stack))

    @property
    def has_word_times(self) -> bool:
        """Whether words can be timed. If not, each has the times of its whole segment."""
        return isinstance(self.decoder, Greedy) or self.decoder.graphs.own.words.aligner is not None

    @functools.cached_property
    def live(self) -> LiveParts:
        """The parts for live streams, loaded at first use. A system that cannot stream is refused with the reason."""
        from bridge.engine.live_network import live_network

        folder = self.setup.model_folder
        try:
            network = live_network(self.network, self.options, self.setup.description.subsampling)
            self.features.local_spectrum()
            knows_silence = self.has_word_times or folder.endpoint_options.get("--endpoint.silence-phones")
            if not (isinstance(self.decoder, GraphDecoder) and knows_silence):
                raise InputError("it needs a graph with word_boundary.int or align_lexicon.int")
        except InputError as error:
            raise CannotStreamError(f"{folder.network} cannot take a live stream: {error}") from None
        with error_context(str(folder.path)):
            endpoints = Endpoints().with_options(folder.endpoint_options)
        self.decoder.graphs.foresight(self.decoder.graphs.own)  # not while the first stream waits
        return LiveParts(network, self.decoder, endpoints, threading.Semaphore(self.threads))

    def scores(self, utterance: Utterance, ivector_period: int = 0) -> Iterator[Array]:
        """The network's output for a whole segment, in blocks. It runs when the first is asked for."""
        options = replace(self.options, online_ivector_period=ivector_period) if ivector_period else self.options
        with closing(self.network.stream([utterance], options, Profile())) as outputs:
            yield from next(outputs).blocks

    def identify(self) -> str:
        """A digest that changes whenever anything does that decides its words: a file, an option or the precision."""
        overrides = self._overrides
        files = {os.path.realpath(path): path.stat() for path in system_files(self.setup.model_folder, overrides)}
        stamps = sorted((path, status.st_size, status.st_mtime_ns) for path, status in files.items())
        features = FeatureOverrides(dither=overrides.features.dither)
        options = replace(overrides, graph=None, srcdir=None, transition_model=None, features=features)
        graph = os.path.realpath(overrides.graph or "/")
        facts = f"{__version__} {self._source.model_id} {self.network.precision} {options} {graph} {stamps}"
        return hashlib.sha256(os.fsencode(facts)).hexdigest()
