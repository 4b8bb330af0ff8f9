"""An acoustic model of Gaussian mixtures as ONNX, so that every command takes it as it takes a network."""

import numpy as np
import onnx

from bridge.importer.graph_builder import GraphBuilder, floats, make_model, tensor
from bridge.kaldi.gmm import LEAST_EXPONENT, Mixtures
from bridge.model.description import Description, Signature


def convert_mixtures(mixtures: Mixtures) -> tuple[onnx.ModelProto, Description]:
    """The model that gives each pdf's log-likelihood, and its description."""
    g, count, dim = GraphBuilder(), len(mixtures.sizes), mixtures.rows.shape[1] // 2
    powers, parts, order = g.concat(["input", g.op("Mul", "input", "input")]), [], []
    for pdfs, rows in mixtures.groups(np.arange(count)):
        # Sums over the last axis are slow, so the pdfs come last.
        rows = rows.reshape(len(pdfs), -1, 2 * dim + 1).transpose(1, 0, 2).reshape(rows.shape)
        logs = g.regroup(g.affine(powers, rows[:, :-1], rows[:, -1]), len(rows) // len(pdfs), len(pdfs))
        highest = g.op("ReduceMax", logs, axes=[2], keepdims=1)
        shares = g.op("Exp", g.op("Clip", g.op("Sub", logs, highest), floats(LEAST_EXPONENT)))
        parts.append(g.op("Add", g.op("Log", g.sum(shares, 2)), g.regroup(highest, len(pdfs))))
        order += pdfs.tolist()
    g.op("Gather", g.concat(parts), np.argsort(order), axis=-1, to_name="output")
    graph = g.finish([tensor("input", "batch", "time", dim)], [tensor("output", "batch", "time", count)])
    signature = Signature("input", "BTD", "output", "BTD")
    return make_model(graph), Description("gmm", signature, dim, count, "logits", "padded", context=(0, 0))
