"""Keep a server busy with good, bad, stalled and killed clients, by gRPC, WebSocket and HTTP: soak.py [MINUTES]

It prints the server's memory, descriptors and shared memory as it goes, and fails if they grow.
"""

import contextlib
import http.client
import itertools
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from bridge.api import BridgeError, Client, Recognizer, Utterance

sys.path.insert(0, str(Path(__file__).parents[1]))
from speech_systems import RATE, WAVS, demo_folder, packets, samples
from support import (
    BRIDGE,
    assert_same,
    dnn,
    http_server,
    outputs,
    random_table,
    running,
    shared_memory_of,
    wait_for,
    write_table,
)


def usage(pid):
    megabytes = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 2**20
    return megabytes, len(os.listdir(f"/proc/{pid}/fd")), Path(f"/proc/{pid}/maps").read_text().count("memfd:kaldi")


def listen(rng, fate):
    """One live stream."""
    path = rng.choice(WAVS[:8])
    if fate == "killed":
        command = [
            BRIDGE,
            "transcribe",
            f"--server={served.address}",
            "--model=speech",
            "--live",
            f"--rate={RATE}",
            "-",
        ]
        with running(*command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
            process.stdin.write(samples(path).tobytes())
            process.stdin.flush()
            time.sleep(2 * rng.random())
        return
    with Client(served.address) as client:
        results = client.recognizer("speech").stream([samples(path)], 1 if fate == "bad" else RATE)
        try:
            count = 1 if fate == "left" else None
            assert list(itertools.islice(results, count)) == heard[path][:count]
        except BridgeError:
            assert fate == "bad"


def call_by_http(rng, fate):
    """One WebSocket or one upload. A caller that leaves or is killed just drops its connection."""
    path, is_whole = rng.choice(WAVS[:8]), fate in ("good", "bad")
    data = b"ID3\3" + bytes(99) if fate == "bad" else path.read_bytes()
    if rng.random() < 0.5:
        body = b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n%s\r\n--x--\r\n' % data
        headers = {"Content-Type": "multipart/form-data; boundary=x", "Content-Length": len(body)}
        with contextlib.closing(http.client.HTTPConnection(urlsplit(served.url).netloc)) as link:
            link.request("POST", "/v1/audio/transcriptions", body[: 999 if fate == "killed" else None], headers)
            if is_whole:
                assert json.load(link.getresponse()).get("text") == (written[path] if fate == "good" else None)
        return
    with connect(served.ws, proxy=None, max_queue=None) as link:
        try:
            for frame in (*packets(data, 4000), *['{"eof" : 1}'] * is_whole):
                link.send(frame)
            if not is_whole:
                link.socket.shutdown(socket.SHUT_RDWR)
                return
            found = " ".join(filter(None, (json.loads(answer).get("text") for answer in link)))
            assert found == " ".join(result.text for result in heard[path] if result.final)
        except ConnectionClosed:
            assert fate == "bad"


def work(seed):
    rng, count = random.Random(seed), 0
    while time.monotonic() < deadline:
        keys, fate = rng.sample(list(table), 6), rng.choice(["good"] * 12 + ["bad", "left"] * 3 + ["killed"])
        count += 1
        if rng.random() < 0.6:
            rng.choice([listen, call_by_http])(rng, fate)
            continue
        if fate == "killed":
            command = [BRIDGE, "nnet-forward", f"--server={served.address}", "net", "ark:feats", "ark:-"]
            with running(*command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                process.stdout.read(rng.randrange(1, 10**7))
                time.sleep(rng.random())
            continue
        with Client(served.address, shared_memory=rng.random() < 0.7) as client:
            utterances = [Utterance(key, table[key]) for key in keys]
            utterances += [Utterance("bad", np.full((9, 6), np.nan, np.float32))] * (fate == "bad")
            results = itertools.islice(client.model("net").forward(utterances), 2 if fate == "left" else None)
            try:
                for key, result in results:
                    assert_same({key: result}, {key: expected[key]})
            except BridgeError:
                assert fate == "bad"
    return count


seconds = 60 * float(sys.argv[1] if sys.argv[1:] else 10)
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    table = random_table(np.random.default_rng(0).integers(1, 1200, 60), 6)
    expected = outputs("nnet-forward", dnn("net", pdfs=1000), write_table("ark:feats", table))
    with Recognizer(demo_folder("speech")) as local:
        heard = {path: list(local.stream([samples(path)], RATE)) for path in WAVS[:8]}
        written = {path: local.transcribe(path).text for path in WAVS[:8]}
    with http_server("net", "speech", "--workers=1") as served, ThreadPoolExecutor(16) as threads:
        _, idle_descriptors, _ = usage(served.pid)
        deadline, memory = time.monotonic() + seconds, []
        streams = threads.map(work, range(16))
        while time.monotonic() < deadline:
            time.sleep(seconds / 200)
            memory.append(usage(served.pid)[0])
            if len(memory) % 20 == 0:
                print("{} MB, {} descriptors, {} rings".format(*usage(served.pid)), flush=True)
        print(f"{sum(streams)} streams")
        wait_for(lambda: usage(served.pid)[1:] == (idle_descriptors, 0) and not shared_memory_of(served.pid))
        quarter = len(memory) // 4
        second, last = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
        print(
            f"median {second} MB in the second quarter and {last} MB in the last; {idle_descriptors} "
            f"descriptors before and after"
        )
        assert last <= 1.05 * second
