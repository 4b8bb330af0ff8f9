"""Live streams and whole files, in this process and on a real server."""

import json
import queue
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile

from bridge.api import BridgeError, Client, Recognizer
from bridge.kaldi.text import read_map
from bridge.rpc.generated import kaldi_bridge_pb2 as pb

from speech_systems import DEMO_MODEL, RATE, SYSTEM, WAVS, flat_layout, samples, transcribe, vosk_layout
from support import BRIDGE, ROOT, bridge, dnn, layer, nnet3, refused, run, running, server, wait_for

SERVED = [SYSTEM / "exp", DEMO_MODEL[1]]


def talk(paths, pause=2.5):
    """The recordings with digital silence between them, and where each starts."""
    parts = [np.append(samples(path), np.zeros(int(pause * RATE), np.int16)) for path in paths]
    return np.concatenate(parts).tobytes(), np.cumsum([0, *map(len, parts)])[:-1] / RATE


def packets(pcm, size=1600):
    return [pcm[start : start + size] for start in range(0, len(pcm), size)]


def finals(results):
    return [result for result in results if result.final]


def status(client):
    return client.servers[0].stub.Status(pb.StatusRequest())


@pytest.fixture(scope="module")
def local():
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as recognizer:
        yield recognizer


@pytest.fixture(scope="module")
def served():
    with server(*SERVED) as process:
        yield process


def test_each_utterance_gets_partial_results_and_one_final_at_its_true_time(local):
    pcm, starts = talk(WAVS[2:], pause=2.5)
    results = list(local.stream(packets(pcm), RATE))
    assert len(results) > 2 * len(finals(results))
    assert all(result.words for result in results)
    texts, references = dict.fromkeys((path.stem for path in WAVS[2:]), ""), read_map(SYSTEM / "test/text")
    for result in finals(results):
        (index,) = {np.searchsorted(starts, word.start + 0.05) - 1 for word in result.words}
        texts[WAVS[2 + index].stem] += f" {result.text}"
    for name, table in (("hyp", texts), ("ref", references)):
        Path(name).write_text("".join(f"{key} {table[key]}\n" for key in texts))
    assert float(run("compute-wer", "--text", "ark:ref", "ark:hyp").stdout.split()[1]) < 20


def test_minutes_of_silence_give_no_result_and_move_no_word(local):
    pcm, starts = talk([WAVS[3]] * 2, pause=125 - len(samples(WAVS[3])) / RATE)
    first, second = finals(local.stream([pcm[: 2 * 130 * RATE]], RATE))
    assert first.text == second.text
    (late,) = finals(local.stream([bytes(2 * 60 * RATE), samples(WAVS[3])], RATE))
    assert (late.text, late.words[-1].end) == (first.text, pytest.approx(first.words[-1].end + 60, abs=0.05))
    assert not list(local.stream([bytes(12345)], RATE))
    np.testing.assert_allclose([w.start - starts[1] for w in second.words], [w.start for w in first.words], atol=0.05)


@pytest.mark.parametrize("rate", [RATE, 11025])
def test_packet_sizes_change_nothing_with_ivectors_dither_or_resampling(rate):
    Path(flat_layout("model", is_recurrent=True), "mfcc.conf").write_text(
        "--sample-frequency=8000\n--use-energy=false\n--snip-edges=false\n"
    )
    pcm = talk(WAVS[:2], pause=0.5)[0]
    with Recognizer("model") as recognizer:
        first, *others = (list(recognizer.stream(packets(pcm, size), rate)) for size in (64_000, 333, 1))
        assert list(recognizer.stream([], rate)) == list(recognizer.stream([b"\0"], rate)) == []
    assert finals(first)
    assert others == [first, first]


def test_endpoints_come_from_the_request_or_the_folder(local):
    pcm, patient = talk(WAVS[2:5], pause=1.2)[0], {f"endpoint.rule{n}.min-trailing-silence": 3 for n in (2, 3, 4)}
    assert len(finals(local.stream([pcm], RATE))) == 3
    assert len(together := finals(local.stream([pcm], RATE, patient))) == 1
    shutil.copytree(SYSTEM / "exp", "exp")
    Path("exp/conf").mkdir()
    Path("exp/conf/online.conf").write_text("".join(f"--{name}={value}\n" for name, value in patient.items()))
    Path("talk.raw").write_bytes(pcm)
    command = ["transcribe", "--model=exp", DEMO_MODEL[1], "--live", f"--rate={RATE}", "talk.raw"]
    assert bridge(*command).stdout == f"talk {together[0].text}\n"
    assert len(bridge(*command, "--endpoint.rule4.min-trailing-silence=1").stdout.splitlines()) == 3
    assert "expected a number" in refused(*command, "--endpoint.rule4.min-trailing-silence=soon")
    with pytest.raises(BridgeError, match="rule9"):
        list(local.stream([pcm], RATE, {"rule9.min-trailing-silence": 1}))


def test_a_server_gives_what_this_process_does(local, served):
    Path("notes.wav").write_text("not audio")
    arguments = ["transcribe", "--format=json", WAVS[0], "notes.wav", WAVS[1]]
    here, there = (bridge(*arguments, *where, check=False) for where in (DEMO_MODEL, [f"--server={served.address}"]))
    assert (there.stdout, there.returncode) == (here.stdout, 1)
    assert "notes.wav: expected whole audio" in there.stderr
    assert "give those options to `serve`" in refused(*arguments, f"--server={served.address}", "--beam=5")
    with Client(served.address) as client:
        assert client.recognizer().transcribe(samples(WAVS[0]), RATE) == local.transcribe(WAVS[0])
        assert status(client).audio_seconds > 3


def test_200_streams_each_get_what_they_get_alone(local, served):
    audio = [samples(path).tobytes() for path in WAVS[:10]]
    alone = [list(local.stream([pcm], RATE)) for pcm in audio]
    with Client(served.address, wait=60) as client, ThreadPoolExecutor(200) as pool:
        remote = client.recognizer()
        together = pool.map(lambda n: list(remote.stream(packets(audio[n % 10], 333 + 20 * n), RATE)), range(200))
        assert list(together) == alone * 20


@pytest.mark.parametrize("is_served", [False, True])
def test_the_command_answers_before_its_input_ends(served, is_served):
    where = [f"--server={served.address}"] if is_served else DEMO_MODEL
    command = [BRIDGE, "transcribe", *where, "--live", f"--rate={RATE}", "--format=json", "-"]
    with running(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(talk(WAVS[3:4], pause=3.5)[0])
        process.stdin.flush()
        flags = iter(lambda: json.loads(process.stdout.readline())["final"], True)
        assert len(list(flags)) > 0
        process.stdin.close()
        assert (process.stdout.read(), process.wait()) == (b"", 0)


def test_a_client_from_the_proto_alone(local, served):
    run(
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        f"-I{ROOT}/protos",
        "--python_out=.",
        "--grpc_python_out=.",
        "kaldi_bridge.proto",
    )
    code = f"""import grpc, kaldi_bridge_pb2 as pb, kaldi_bridge_pb2_grpc as rpc
stub, audio = rpc.BridgeStub(grpc.insecure_channel("{served.address}")), open("{WAVS[3]}", "rb").read()
print(stub.Recognize(pb.RecognizeRequest(audio=audio)).transcripts[0].text)
config, samples = pb.LiveRequest(config=pb.LiveConfig(sample_rate={RATE})), pb.LiveRequest(audio=audio[44:])
print(*(reply.transcript.final for reply in stub.RecognizeStream(iter([config, samples]))))
for messages in ([samples], [config, config], [pb.LiveRequest(config=pb.LiveConfig())]):
    try: list(stub.RecognizeStream(iter(messages)))
    except grpc.RpcError as error: print(error.code().name)"""
    text, flags, *codes = run(sys.executable, "-c", code).stdout.splitlines()
    assert text == local.transcribe(WAVS[3]).text
    assert (flags.split()[0], flags.split()[-1], codes) == ("False", "True", ["INVALID_ARGUMENT"] * 3)


@pytest.mark.parametrize("has_spare", [True, False])
def test_when_its_server_dies_a_stream_resends_the_unfinished_utterance_or_says_what_was_lost(local, has_spare):
    pcm, starts = talk(WAVS[2:5])
    cut, waiting = 2 * int((starts[1] + 1.5) * RATE), queue.SimpleQueue()
    with server(*SERVED) as first, server(*SERVED) if has_spare else server(dnn("net")) as second:
        second.send_signal(signal.SIGSTOP)
        with Client(f"{first.address},{second.address}", wait=1) as client:
            messages = [pb.LiveRequest(config=pb.LiveConfig(sample_rate=RATE)), pb.LiveRequest(audio=pcm[:cut])]
            replies = list(client.servers[0].stub.RecognizeStream(iter(messages)))
            settled = next(reply.settled_seconds for reply in replies if reply.transcript.final)
            results = client.recognizer().stream(iter(waiting.get, None), RATE)
            waiting.put(pcm[:cut])
            assert next(result for result in results if result.final).words[-1].end <= settled
            assert not next(results).final
            first.kill()
            second.send_signal(signal.SIGCONT)
            waiting.put(pcm[cut:])
            waiting.put(None)
            if not has_spare:
                with pytest.raises(BridgeError, match=r"the audio from \d\.\d+ s on is not recognised"):
                    list(results)
                return
            found = [word for result in finals(results) for word in result.words]
    expected = [word for r in finals(local.stream([pcm[2 * round(settled * RATE) :]], RATE)) for word in r.words]
    assert [word.word for word in found] == [word.word for word in expected]
    np.testing.assert_allclose([word.start - settled for word in found], [word.start for word in expected], atol=1e-3)
    assert starts[1] <= found[0].start < starts[1] + 1


def test_a_full_server_refuses_a_stream_and_a_killed_one_frees_its_place():
    with server(*SERVED, "--max-live-streams=1") as process, Client(process.address, wait=0) as client:
        command = [BRIDGE, "transcribe", f"--server={process.address}", "--live", f"--rate={RATE}", "-"]
        with running(*command, stdin=subprocess.PIPE):
            wait_for(lambda: status(client).live_streams == 1)
            with pytest.raises(BridgeError, match="cannot keep up"):
                list(client.recognizer().stream([samples(WAVS[0])], RATE))
            assert client.recognizer().transcribe(WAVS[0]).words
        wait_for(lambda: status(client).live_streams == 0)
        assert finals(client.recognizer().stream([samples(WAVS[0])], RATE))


def test_a_bidirectional_model_takes_files_but_no_stream():
    shutil.copytree(SYSTEM / "exp", "exp", ignore=shutil.ignore_patterns("final.*"))
    config = "input-node name=input dim=13\n"
    config += layer("x", "Affine", "Append(input, IfDefined(Offset(y, 1)))", "input-dim=301 output-dim=288")
    raw = nnet3("net", config + layer("y", "Tanh", "x", "dim=288") + "output-node name=output input=x\n")
    run("nnet3-am-init", SYSTEM / "exp/final.mdl", raw, "exp/final.mdl")
    Path("exp/frame_subsampling_factor").write_text("1\n")
    with server("exp", DEMO_MODEL[1], "--beam=9") as process:
        there = [f"--server={process.address}", WAVS[0]]
        assert transcribe(*there) == transcribe("--model=exp", DEMO_MODEL[1], "--beam=9", WAVS[0])
        assert "bidirectional" in refused("transcribe", "--live", "--rate=8000", *there)


def test_a_model_that_cannot_stream_still_takes_files_and_one_with_no_graph_says_so():
    model = vosk_layout(flat_layout("flat"), "model")
    Path(model, "conf/mfcc.conf").write_text("--sample-frequency=8000\n--subtract-mean=true\n")
    soundfile.write("u.flac", samples(WAVS[0]), RATE)
    with server(model, dnn("net")) as process:
        there = [f"--server={process.address}", "u.flac"]
        assert transcribe("--model=model", *there) == transcribe("--model=model", "u.flac")
        assert "made from a whole utterance" in refused("transcribe", "--model=model", "--live", "--rate=8000", *there)
        assert "without a graph" in refused("transcribe", "--model=net", *there)
        assert "model: from files\n" in bridge("status", there[0]).stdout
