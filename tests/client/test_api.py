"""The client takes plain Python values, and fails only with BridgeError."""

import numpy as np
import pytest

from bridge.api import BridgeError, Client, Options, Utterance

from support import (
    layer,
    nnet3,
    server,
)


def test_the_api_takes_plain_python_values():
    config = "input-node name=input dim=2\ninput-node name=ivector dim=3\noutput-node name=output input=a\n"
    nnet3(
        "net", config + layer("a", "Affine", "Append(input, ReplaceIndex(ivector, t, 0))", "input-dim=5 output-dim=2")
    )
    x, ivector = np.ones((4, 2), np.float32), np.arange(3, dtype=np.float32)
    with server("net") as served:
        with Client(served.address) as client:
            model = client.model()
            expected = model.compute(x, ivectors=ivector)
            ((_, ours),) = model.forward([Utterance("k", x.tolist(), ivector)], Options(log_priors=[1, 2]))
            assert np.allclose(ours, expected - [1, 2])
            for bad, message in (
                (lambda: Options(log_priors=["a"]), "log_priors are not"),
                (lambda: Options(log_priors=[[1, 2]]), "log_priors"),
                (lambda: model.compute([[1, 2], [3]]), "features are not"),
                (lambda: model.compute(x, ivectors=np.ones((1, 1, 3))), "i-vectors, got shape"),
            ):
                with pytest.raises(BridgeError, match=message):
                    bad()
        for call in (client.model, lambda: model.compute(x, ivectors=ivector)):
            with pytest.raises(BridgeError, match="the Client is closed"):
                call()
