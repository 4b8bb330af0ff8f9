"""Run on the mock GPU: `count_copies.py MODEL FACTOR whole|live` has the mock print its counts for ten batches."""

import ctypes
import sys
from contextlib import ExitStack

import numpy as np

from bridge.engine.engine import EngineResources
from bridge.engine.live_network import live_network
from bridge.engine.local_model import LocalModel
from bridge.forward.profile import Profile
from bridge.forward.request import NetworkInput, Options, Utterance
from bridge.model.source import open_source

path, factor, kind = sys.argv[1], int(sys.argv[2]), sys.argv[3]
with ExitStack() as stack:
    model = LocalModel.alone(EngineResources("cuda"), stack.enter_context(open_source(path)), Options(factor), stack)
    d, totals = model.description, model.engine.scheduler.totals
    options = Options(factor, extra_left_context=9, log_priors=np.ones(d.output_dim), acoustic_scale=0.5)
    ivector = np.ones((1, d.ivector_dim), np.float32) if d.ivector_dim else None
    features = np.ones((d.sample_rate or 45, d.input_dim), np.float32)
    stream = live_network(model, options, factor).start(Profile()) if kind == "live" else None
    for tag in (b"warm", b"counted"):
        start = totals.batches
        while totals.batches < start + 10:
            if stream:
                next(stream.push([NetworkInput(features[:1], ivector, False)]))
            else:
                list(model.forward([Utterance("u", features, ivector, d.sample_rate)], options))
        ctypes.CDLL("libcudart.so.13").mock_dump(tag)
    print(model.network.is_bound, model.device)
