"""Several processes are one server, or one `transcribe`, to clients, metrics and signals."""

import contextlib
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from websockets.sync.client import connect

from bridge.api import Client, Recognizer
from bridge.rpc.generated import kaldi_bridge_pb2 as pb

from speech_systems import DEMO_MODEL, RATE, SYSTEM, WAVS, samples
from support import BRIDGE, bridge, dnn, http_server, refused, run, running, server, wait_for

SERVED = [SYSTEM / "exp", DEMO_MODEL[1], "--workers=2"]


def status(client):
    return client.servers[0].stub.Status(pb.StatusRequest())


def workers_of(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def open_stream(client):
    """A live call that has been admitted or refused, and the queue of its requests."""
    requests, before = queue.SimpleQueue(), status(client).live_streams
    requests.put(pb.LiveRequest(config=pb.LiveConfig(sample_rate=RATE)))
    call = client.servers[0].next_stub().RecognizeStream(iter(requests.get, None))
    call.add_done_callback(lambda _: requests.put(None))
    wait_for(lambda: call.done() or status(client).live_streams > before)
    return call, requests


def socket_text(url, pcm):
    with connect(url, proxy=None) as link:
        for frame in (pcm, '{"eof": 1}'):
            link.send(frame)
        return " ".join(filter(None, (json.loads(answer).get("text") for answer in link)))


def test_every_way_in_gives_one_processs_words_and_the_counts_cover_all_workers():
    audio = [samples(path) for path in WAVS[:6]]
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as local:
        live = [[result for result in local.stream([each], RATE) if result.final] for each in audio]
        whole = [local.transcribe(path) for path in WAVS[:2]]
    with http_server(*SERVED, "--metrics=0", listen="localhost:0") as served, Client(served.address) as client:
        remote = client.recognizer()
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(lambda each: [r for r in remote.stream([each], RATE) if r.final], audio)) == live
        assert [remote.transcribe(path) for path in WAVS[:2]] == whole
        for _ in range(2):
            assert socket_text(served.ws, audio[0].tobytes()) == " ".join(result.text for result in live[0])
        wait_for(lambda: not status(client).open_streams)
        found, seconds = status(client), sum(map(len, [*audio, *audio[:2], audio[0], audio[0]])) / RATE
        assert (found.workers, found.models[0].usage.calls, found.audio_seconds) == (2, 10, pytest.approx(seconds))
        metrics = urllib.request.urlopen(re.search(r"Metrics are at (\S+)", served.log.read_text())[1]).read().decode()
        assert float(re.search(r"\nkaldi_bridge_audio_seconds_total (\S+)", metrics)[1]) == pytest.approx(seconds)
        own_bytes = int(Path(f"/proc/{served.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        assert float(re.search(r"\nprocess_resident_memory_bytes (\S+)", metrics)[1]) > 2 * own_bytes
        assert served.log.read_text().count("Serving HTTP") == 1


def test_streams_are_spread_limited_and_drained_across_workers():
    with server(*SERVED, "--max-live-streams=4") as served, Client(served.address) as client:
        workers = workers_of(served)
        client.recognizer()  # which learns how many there are

        def count_threads():
            return np.array([len(os.listdir(f"/proc/{pid}/task")) for pid in workers])

        before, streams = count_threads(), [open_stream(client) for _ in range(5)]
        assert (count_threads() - before).min() >= 4
        assert streams.pop()[0].code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        for pid in (served.pid, *workers):  # as Ctrl-C and systemd do
            os.kill(pid, signal.SIGTERM)
        wait_for(lambda: not Path(served.address.removeprefix("unix:")).exists())
        for call, requests in streams:
            requests.put(pb.LiveRequest(audio=samples(WAVS[0]).tobytes()))
            requests.put(None)
            assert any(response.transcript.final for response in list(call))
        assert served.wait(20) == 0
    assert not any(map(is_running, workers))


def test_a_reload_reaches_every_worker_and_large_results_pass_whole():
    dnn("net")
    features = np.random.default_rng(0).standard_normal((400_000, 6), np.float32)
    with http_server("net", "--workers=2") as served, Client(served.address, shared_memory=False) as client:
        old = client.model().compute(features)
        with Client(served.address) as other:
            assert np.array_equal(other.model().compute(features), old)
        shutil.move(dnn("next", pdfs=7), "net")
        served.send_signal(signal.SIGHUP)
        wait_for(lambda: "Reload done: 1 of 1" in served.log.read_text())
        first, second = (client.model("net").compute(features[:9]) for _ in range(2))
        assert np.array_equal(first, second)
        assert first.shape == (9, 7)
        assert status(client).models[0].usage.reloads == 1


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
def test_when_one_process_dies_the_others_leave_and_nothing_stays(victim, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    with server(dnn("net"), "--workers=3", stderr=subprocess.PIPE, env=environment) as served:
        workers = workers_of(served)
        os.kill(workers[1] if victim == "worker" else served.pid, signal.SIGKILL)
        assert served.wait(20) != 0
        wait_for(lambda: not any(map(is_running, workers)))
        assert (f"the worker process {workers[1]} has died" in served.stderr.read()) == (victim == "worker")
        assert not list(temporary.glob("kaldi-bridge-*"))


def test_a_failure_to_start_is_told_once():
    Path("net").write_text("<Nnet> nonsense")
    done = run(BRIDGE, "serve", "net", "--workers=3", "--listen=unix:s", check=False)
    assert (done.returncode, done.stderr.count("ERROR"), Path("s").exists()) == (1, 1, False)
    assert "net" in done.stderr
    with server(dnn("net"), "--workers=2", listen="localhost:0") as served:
        assert "another server" in refused("serve", "net", "--workers=2", f"--listen={served.address}")
    assert "is for the CPU" in refused("serve", "net", "--workers=2", "--device=cuda")
    assert "expected a file or a folder" in refused("serve", "cat net |", "--workers=2")


@pytest.mark.parametrize(
    ("command", "cores", "has_workers"),
    [
        (["serve", *SERVED[:2], "--listen=unix:s"], 3, True),
        (["serve", *SERVED[:2], "--listen=unix:s", "--threads=2"], 3, False),
        (["serve", SYSTEM / "exp", "--listen=unix:s"], 3, False),
        (["transcribe", *DEMO_MODEL, *WAVS * 20], 8, True),
        (["transcribe", *DEMO_MODEL, *WAVS[:8]], 8, False),
    ],
)
def test_only_much_speech_on_a_large_host_gets_workers_unasked(command, cores, has_workers):
    code = f"import os; os.sched_getaffinity = lambda _: range({cores}); os.fork = lambda: os._exit(77)\n"
    code += "from bridge.model import cores; cores._quota = lambda _: 0\nfrom bridge.cli.main import main; main()"
    with running(sys.executable, "-c", code, *command, stdout=subprocess.PIPE) as process:
        assert (not process.stdout.readline() and process.wait() == 77) == has_workers


def test_workers_give_the_same_transcripts_name_a_bad_file_and_die_with_the_command():
    Path("bad.wav").write_text("not audio")
    command = ["transcribe", *DEMO_MODEL, "--format=json", *WAVS[:3], "bad.wav", *WAVS[3:6]]
    one, two = (bridge(*command, f"--workers={count}", check=False) for count in (1, 2))
    assert (two.stdout, two.returncode, len(two.stdout.splitlines())) == (one.stdout, 1, 6)
    assert re.findall("ERROR.*", two.stderr) == re.findall("ERROR.*", one.stderr)
    for number in (signal.SIGTERM, signal.SIGKILL):
        with running(BRIDGE, "transcribe", *DEMO_MODEL, *WAVS * 50, "--workers=2", stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            workers = workers_of(process)
            assert len(workers) == 2
            process.send_signal(number)
            assert process.wait(10) in (-number, 128 + number)
            wait_for(lambda pids=workers: not any(map(is_running, pids)))
