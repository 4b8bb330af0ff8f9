"""The compiler's passes, in order."""

import numpy as np
import onnx

from bridge.errors import InputError
from bridge.importer.graph_builder import GraphBuilder, ints, make_model, tensor
from bridge.importer.nnet3 import ir
from bridge.importer.nnet3.emitter import Emitter
from bridge.importer.nnet3.fold import fold
from bridge.importer.nnet3.lower import Lowered, lower
from bridge.importer.nnet3.reader import Nnet3
from bridge.importer.nnet3.timing import Timing
from bridge.importer.nnet3.undefined_frames import mask_undefined_frames
from bridge.model.description import EXTRA_CONTEXT, IVECTOR, MARGINS, Chunking, Description, Signature
from bridge.model.import_options import ImportOptions


def time_network(nnet: Nnet3, options: ImportOptions) -> tuple[Lowered, Timing]:
    """The passes before anything is written."""
    network = lower(nnet, options.output or "output", ivector_per_frame=options.looped)
    with np.errstate(all="ignore"):
        fold(network.output)
    mask_undefined_frames(network.output)
    return network, Timing(network.output, options.subsampling or 1)


def compile_nnet3(nnet: Nnet3, options: ImportOptions) -> tuple[onnx.ModelProto, Description]:
    """A graph that gives every `options.subsampling`-th frame of one output."""
    subsampling, output_name = options.subsampling or 1, options.output or "output"
    network, timing = time_network(nnet, options)
    g = GraphBuilder()
    # An input that is also a constant has a default, so plain users need not know of these two.
    optional = [g.constant(ints(0, 0), name) for name in (MARGINS, EXTRA_CONTEXT)]
    g.rename(Emitter(g, timing).values[network.output].name, "output")
    inputs = [tensor("input", "batch", "time", network.input_dim)]
    if network.ivector_dim:
        axes = ("batch", "time") if options.looped else ("batch",)
        inputs.append(tensor(IVECTOR, *axes, network.ivector_dim))
    inputs += [tensor(name, 2, element=onnx.TensorProto.INT64) for name in optional]
    graph = g.finish(inputs, [tensor("output", "batch", "output_time", network.output.dim)])

    lacks = [timing.may_lack(node) for node in timing.spans]
    sees_start = any(left for left, _ in lacks) or network.modulus % timing.period != 0
    sees_end = any(right for _, right in lacks)
    last = network.output.inputs[0].node.op
    kinds = {"Softmax": "probabilities", "LogSoftmax": "log-probabilities"}
    return make_model(graph), Description(
        origin="nnet3",
        signature=Signature("input", "BTD", "output", "BTD"),
        input_dim=network.input_dim,
        output_dim=network.output.dim,
        output_kind=kinds.get(last.name if isinstance(last, ir.Apply) else "", "logits"),  # type: ignore[arg-type]
        batching="equal" if sees_end else "padded",
        context=timing.context,
        subsampling=subsampling,
        chunking=Chunking(network.ivector_dim, network.modulus, sees_start, sees_end, options.looped),
        priors=_priors(nnet, network.output.dim, output_name),
    )


def _priors(nnet: Nnet3, output_dim: int, output_name: str) -> tuple[float, ...]:
    if not nnet.priors.size or (output_name != "output" and len(nnet.priors) != output_dim):
        return ()
    if len(nnet.priors) != output_dim or not np.isfinite(nnet.priors).all():
        raise InputError(f"expected {output_dim} finite priors, one for each output, found {len(nnet.priors)}")
    return tuple(nnet.priors.tolist())
