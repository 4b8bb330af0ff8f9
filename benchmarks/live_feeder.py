"""Send WAV files at their real pace, in 100 ms packets. Usage: (vosk MODEL | bridge ADDR | socket URL) STREAMS WAV...

Prints each one's words, and the seconds from its last packet to its last result.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import vosk_peer

Recognise = Callable[[Iterable[bytes], int], list[dict[str, object]]]


def on_server(address: str) -> Recognise:
    """Recognise through our gRPC client."""
    from bridge.api import Client

    recognizer = Client(address).recognizer()

    def recognise(packets: Iterable[bytes], rate: int) -> list[dict[str, object]]:
        finals = (result for result in recognizer.stream(packets, rate) if result.final)
        return [{"word": word.word, "confidence": word.confidence} for result in finals for word in result.words]

    return recognise


def on_socket(url: str) -> Recognise:
    """Recognise through vosk-server's protocol."""
    from websockets.sync.client import connect

    def recognise(packets: Iterable[bytes], rate: int) -> list[dict[str, object]]:
        with connect(url, proxy=None, compression=None, max_queue=None, ping_interval=None, open_timeout=None) as link:
            link.send(json.dumps({"config": {"sample_rate": rate}}))
            for packet in packets:
                link.send(packet)
            link.send('{"eof" : 1}')
            return vosk_peer.words_of(map(str, link))

    return recognise


def _feed(recognise: Recognise, name: str) -> str:
    (packets, rate), due = vosk_peer.read_packets(name, 0), time.monotonic()

    def paced() -> Iterator[bytes]:
        nonlocal due
        for packet in packets:
            due += len(packet) / 2 / rate
            time.sleep(max(due - time.monotonic(), 0))
            yield packet

    words = recognise(paced(), rate)
    return json.dumps({"key": Path(name).stem, "words": words, "latency": time.monotonic() - due})


if __name__ == "__main__":
    side, where, streams, *names = sys.argv[1:]
    remote = {"bridge": on_server, "socket": on_socket}.get(side)
    chosen = remote(where) if remote else partial(vosk_peer.recognise, vosk_peer.load(where))
    with ThreadPoolExecutor(int(streams)) as pool:
        for number in range(int(streams)):  # callers do not all begin at the same moment
            pool.submit(time.sleep, number / int(streams))
        print(*pool.map(partial(_feed, chosen), names), sep="\n")
