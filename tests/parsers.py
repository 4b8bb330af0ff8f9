"""The parsers as functions of bytes, for the fuzzer and its findings. Each returns the errors that it met."""

import contextlib
import ctypes
import functools
import io
import json
import shutil
import signal
import struct
from http.client import HTTPConnection
from pathlib import Path

import grpc
import numpy as np
import soundfile
from google.protobuf.message import DecodeError
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from bridge.api import BridgeError, Options, Recognizer, Utterance, read_alignments, read_matrices, read_vectors
from bridge.engine.engine import Engine, EngineResources
from bridge.engine.gmm import GmmModel
from bridge.engine.local_model import LocalModel
from bridge.graph.files import LookaheadFiles, load_graph, load_lookahead
from bridge.importer.convert import convert
from bridge.kaldi.objects import open_object
from bridge.kaldi.readers import read_objects
from bridge.kaldi.transition_model import TransitionModel
from bridge.lattice.best_words import best_words
from bridge.lattice.consensus import consensus_words
from bridge.lattice.determinize import determinize, with_one_path_each
from bridge.lattice.reader import read_lattice
from bridge.lattice.writer import lattice_bytes
from bridge.lm.rescoring import Rescorer
from bridge.model.folder import Rescoring
from bridge.model.input_file import InputFile
from bridge.model.source import open_source
from bridge.rpc import codec
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.search.beam_search import BeamSearch
from bridge.search.options import SearchOptions
from bridge.server.registry import Registry
from bridge.server.served_model import ModelOrigin, ServedModel
from bridge.server.service import Service
from bridge.system.discovery import DecodeOverrides
from bridge.transcripts.phrase_lists import read_phrases, read_text_lines
from bridge.transcripts.vocabulary import read_terms

from graphs import MODEL, compile_graph, random_graph, random_scores
from lookahead_graphs import FILES, demo_lookahead, fst_shell
from speech_systems import EXTRACTOR, RATE, SYSTEM, WAVS, flat_layout, samples, vosk_layout
from support import http_server, layer, nnet3, random_table


def errors_of(*actions):
    errors = []
    for action in actions:
        try:
            action()
        except BridgeError as error:
            errors.append(str(error))
    return errors


def table(data, kind="ark"):
    Path("input").write_bytes(data)
    return errors_of(
        *(lambda read=read: list(read(f"{kind}:input")) for read in (read_matrices, read_vectors, read_alignments))
    )


def scp(data):
    # An scp may name any command or file; random ones must not be run or opened.
    return [] if set(data) & set(b"|/-") else table(data, "scp")


def model(data):
    def load():
        with open_source("input") as source:
            convert(source)

    Path("input").write_bytes(data)
    return errors_of(load)


class Refusal(Exception):
    pass


class Context:
    """What the service uses of gRPC's context. A socket would hide coverage from the fuzzer, and slow it."""

    def peer(self):
        return "fuzzer"

    def is_active(self):
        return True

    def cancel(self):
        pass

    def abort(self, code, message):
        raise Refusal(code, message)


def refusals_of(call):
    try:
        call(Context())
    except Refusal as refusal:
        if refusal.args[0] == grpc.StatusCode.ABORTED:  # the code for a bug
            raise
        return [refusal.args[1]]
    return []


def sample_requests():
    x, ivectors = random_table([7, 2], 2).values()
    options = Options(online_ivector_period=5, extra_left_context=2, pool="max", pool_stride=2, log_priors=x[0])
    setup = pb.StreamRequest(setup=codec.encode_setup(pb.Model(), options))
    blocks = [pb.StreamRequest(block=block) for block in codec.encode_utterance(Utterance("key", x, ivectors))]
    yield b"".join(struct.pack("<H", m.ByteSize()) + m.SerializeToString() for m in [setup, *blocks, *blocks])


def requests():
    """Gives the function for a stream of length-prefixed messages."""
    config = "input-node name=input dim=2\ninput-node name=ivector dim=2\noutput-node name=output input=a\n"
    config += layer(
        "a",
        "Affine",
        "Append(input, ReplaceIndex(ivector, t, 0), IfDefined(Offset(a, -1)))",
        "input-dim=6 output-dim=2",
    )
    stack = contextlib.ExitStack()
    engine = stack.enter_context(Engine(EngineResources(is_shared=True)))
    served = ServedModel.of(LocalModel(engine, stack.enter_context(open_source(nnet3("served", config)))))
    stack.enter_context((registry := Registry(engine, {"served": lambda: served})).loaded())
    service = Service(registry, 0, 0)

    def stream(data, _=stack):
        messages = []
        with contextlib.suppress(DecodeError):
            while len(data) > 2:
                end = 2 + int.from_bytes(data[:2], "little")
                messages.append(pb.StreamRequest.FromString(data[2:end]))
                data = data[end:]
        return refusals_of(lambda context: list(service.ForwardStream(iter(messages), context)))

    return stream


FOLDER_FILES = (
    *("conf/model.conf", "conf/mfcc.conf", "graph/phones/word_boundary.int", "graph/words.txt"),
    *(f"ivector/{name}" for name in EXTRACTOR.values()),
)
GRAPH_FILES = ("final.mdl", "HCLG.fst", *FILES)


@contextlib.contextmanager
def replaced(paths, data):
    """The first byte picks one of the files, and the rest stands in for it."""
    path = Path(paths[data[0] % len(paths) if data else 0])
    original = path.read_bytes()
    path.write_bytes(data[1:])
    try:
        yield
    finally:
        path.write_bytes(original)


def originals(paths):
    return [bytes([number]) + Path(path).read_bytes() for number, path in enumerate(paths)]


def graphs():
    """Gives the function for a transition model or a graph, which are also searched."""
    rng = np.random.default_rng(0)
    shutil.copy(MODEL, "final.mdl")
    compile_graph(random_graph(rng), "HCLG.fst")
    compile_graph("0 1 0 0 1\n0 1 1 1\n1 1 1 1\n1 0 2 2 3\n1 1 3 3\n1\n", "G.fst")
    Path("symbols").write_text("<eps> 0\na 1\nb 2\nc 3\n")
    fst_shell(
        """fstarcsort --sort_type=olabel HCLG.fst | fstconvert --fst_type=olabel_lookahead > HCLr.fst
        fstsymbols --{i,o}symbols=symbols G.fst | fstconvert --fst_type=ngram > Gr.fst; echo 3000 > disambig_tid.int"""
    )

    def search():
        with open_object("final.mdl") as reader:
            transitions = TransitionModel.read(reader)
        with contextlib.ExitStack() as stack:
            whole = load_graph(InputFile("HCLG.fst", stack), transitions).graph
            for graph in (whole, load_lookahead(LookaheadFiles.open(FILES, stack), transitions)[0]):
                (searcher := BeamSearch(transitions, options := SearchOptions(), low_memory=True)).start(graph)
                searcher.advance(random_scores(np.random.default_rng(0), 5))
                if searcher.has_tokens:
                    searcher.finish()
                    searcher.best_path()
                    determinize(searcher.take_lattice(), transitions, options)

    def load(data):
        with replaced(GRAPH_FILES, data):
            return errors_of(search)

    return load


LATTICE_FILES = ["compact", "states", "text", "G.fst", "G.carpa"]


def lattices():
    """Gives the function for a table of lattices or a language model, which are also rescored and scored."""
    Path("text").write_text("u\n0 1 1 1,2,3_4\n0 1 2 1,2,3_5\n0 2 0 1,1,1_1_1\n1 2 1 0,1,7\n1\n2 1,0,\n\n")
    Path("lm").write_text(
        "\\data\\\nngram 1=4\nngram 2=2\nngram 3=1\n\n\\1-grams:\n-1 1 -1\n-1 2\n-1 3 -1\n-1 4\n\n"
        "\\2-grams:\n-1 3 1 -1\n-1 1 4\n\n\\3-grams:\n-1 3 1 1\n\n\\end\\\n"
    )
    compile_graph("0 1 0 0 1\n0 1 1 1\n1 1 1 1\n1 0 2 2 3\n1\n", "G.fst")
    fst_shell(
        """lattice-copy ark:text ark:compact; lattice-copy --write-compact=false ark:text ark:states
        arpa-to-const-arpa --bos-symbol=3 --eos-symbol=4 lm G.carpa"""
    )

    def rescore():
        rescorer = Rescorer(Rescoring(Path("G.fst"), Path("G.carpa"), ()))
        for name in LATTICE_FILES[:3]:
            for _, lattice in read_objects(f"ark:{name}", read_lattice):
                lattice_bytes(rescored := rescorer.rescore(with_one_path_each(lattice, -1)))
                if best_words(rescored, np.ones((2, 2), np.float32)):
                    consensus_words(rescored)

    def load(data):
        with replaced(LATTICE_FILES, data):
            return errors_of(rescore)

    return load


def folders():
    """Gives the function for a published model's configs, word lists and i-vector extractor, which are also used."""
    folder, audio = vosk_layout(flat_layout("flat"), "vosk"), samples(WAVS[0])[2000:5000]

    def recognise():
        with Recognizer(folder, threads=1) as recognizer:
            recognizer.transcribe(audio, RATE)
            list(recognizer.stream([audio], RATE))

    def load(data):
        with replaced([folder / name for name in FOLDER_FILES], data):
            return errors_of(recognise)

    return load


def sample_audio():
    for kind in ("WAV", "FLAC", "OGG", "MP3", "AIFF"):
        soundfile.write(file := io.BytesIO(), samples(WAVS[0])[2000:3200], RATE, format=kind)
        yield b"\0" + pb.RecognizeRequest(audio=file.getvalue(), split_channels=True).SerializeToString()
    config = pb.LiveConfig(sample_rate=16000, endpoint={"rule2.min-trailing-silence": "0.3"}, phrases=["call on"])
    yield b"\1" + config.SerializeToString()


def audio():
    """Gives the function for a request with a file, or after a first byte that is odd, for a live stream's config."""
    stack, overrides = contextlib.ExitStack(), DecodeOverrides(demo_lookahead("graph", "ngram"))
    engine = stack.enter_context(Engine(EngineResources(is_shared=True, max_seconds=20)))
    origin = ModelOrigin(str(SYSTEM / "exp"), None, overrides)
    stack.enter_context((registry := Registry(engine, {"demo": lambda: ServedModel.load(engine, origin)})).loaded())
    service, packet = Service(registry, 0, 10), pb.LiveRequest(audio=samples(WAVS[0])[:1001].tobytes())

    def call(data, _=stack):
        with contextlib.suppress(DecodeError):
            if data[:1] and data[0] % 2:
                requests = iter([pb.LiveRequest(config=pb.LiveConfig.FromString(data[1:])), packet])
                return refusals_of(lambda context: list(service.RecognizeStream(requests, context)))
            request = pb.RecognizeRequest.FromString(data[1:])
            return refusals_of(lambda context: service.Recognize(request, context))
        return []

    return call


MIXTURE_FILES = ["text.mdl", "binary.mdl"]


def mixtures():
    """Gives the function for a GMM, which also scores some frames and is imported."""
    Path("topo").write_text(
        "<Topology> <TopologyEntry> <ForPhones> 1 2 </ForPhones> <State> 0 <PdfClass> 0 <Transition> 0 0.5 "
        "<Transition> 1 0.5 </State> <State> 1 </State> </TopologyEntry> </Topology>"
    )
    fst_shell("gmm-init-mono topo 2 binary.mdl tree; gmm-copy --binary=false binary.mdl text.mdl")

    def score():
        for name in MIXTURE_FILES:
            with contextlib.ExitStack() as stack:
                gmm = GmmModel(InputFile(name, stack))
                list(gmm.scores(np.ones((3, gmm.dim)), None))
                convert(stack.enter_context(open_source(name)))

    def load(data):
        with replaced(MIXTURE_FILES, data):
            return errors_of(score)

    return load


SAMPLE_WORDS = [
    b"\0Zork\npound key\nR2D2\tare two\tto\n",
    b"\1Please, press the Zork-key!\n7 times.",
    b'\2["call [unk]", "Zork on."]',
]


def words():
    """Gives the function for a file that is, by its first byte, a vocabulary, a text to align or a list of phrases."""
    recognizer, audio = Recognizer(SYSTEM / "exp", SYSTEM / "graph", threads=1), samples(WAVS[0])[2000:6000]
    uses = (
        lambda path: recognizer.transcribe(audio, RATE, vocabulary=map(str, read_terms(path))),
        lambda path: recognizer.align(audio, "\n".join(read_text_lines(path)), RATE),
        lambda path: recognizer.transcribe(audio, RATE, phrases=read_phrases(path)),
    )

    def use(data):
        (path := Path("input")).write_bytes(data[1:])
        return errors_of(lambda: uses[sum(data[:1]) % 3](path))

    return use


def sample_web():
    config = {"sample_rate": 8000, "phrase_list": ["call on"], "vocabulary": ["Zork"], "max_alternatives": 2}
    yield b"\1" + json.dumps({"config": config | {"words": 1, "model": "exp"}}).encode()
    soundfile.write(file := io.BytesIO(), samples(WAVS[0])[2000:2100], RATE, format="WAV")
    fields = {
        b'"model"': b"exp",
        b'"text"': b"on",
        b'"response_format"': b"srt",
        b'"file"; filename="a"': file.getvalue(),
    }
    parts = (b"--x\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n" % each for each in fields.items())
    yield b"\0" + b"".join(parts) + b"--x--\r\n"


def web():
    """Gives the function for a form sent to a real server, or after a first byte that is odd, a socket's text frame."""
    stack = contextlib.ExitStack()
    # The fuzzer exits without cleaning up, so the server must end with its parent.
    with_parent = functools.partial(ctypes.CDLL(None).prctl, 1, int(signal.SIGTERM))
    served = stack.enter_context(http_server(SYSTEM / "exp", f"--graph={SYSTEM}/graph", preexec_fn=with_parent))

    def call(data):
        if sum(data[:1]) % 2:
            with connect(served.ws, proxy=None) as socket, contextlib.suppress(ConnectionClosed):
                for frame in (data[1:].decode(errors="replace"), samples(WAVS[0])[:3000].tobytes(), '{"eof": 1}'):
                    socket.send(frame)
                list(socket)
            assert socket.close_code in (1000, 1008), socket.close_reason
            return [socket.close_reason] * (socket.close_code != 1000)
        with contextlib.closing(HTTPConnection(served.url.removeprefix("http://"))) as link:
            link.request(
                "POST", "/v1/audio/transcriptions", data[1:], {"Content-Type": "multipart/form-data; boundary=x"}
            )
            body = (response := link.getresponse()).read()
        assert response.status < 500, body
        return [] if response.status == 200 else [json.loads(body)["error"]["message"]]

    call.close = stack.close
    return call


TARGETS = {
    "mixtures": mixtures,
    "words": words,
    "web": web,
    "tables": lambda: table,
    "scp": lambda: scp,
    "models": lambda: model,
    "requests": requests,
    "graphs": graphs,
    "lattices": lattices,
    "folders": folders,
    "audio": audio,
}
