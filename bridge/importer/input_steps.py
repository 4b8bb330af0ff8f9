"""What goes in front of a network: a Kaldi feature transform, then global normalisation and splicing."""

from bridge.errors import InputError
from bridge.importer.graph_builder import floats
from bridge.importer.nnet1.feedforward import splice_layer
from bridge.importer.nnet1.layer import Layer
from bridge.importer.nnet1.network import Nnet1, read_network
from bridge.model.source import ModelSource


class InputSteps:
    """The steps that a model's source asks for in front of its network."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._transform = Nnet1([], 0, 0)
        if source.transform:
            with source.transform.reading_kaldi() as reader:
                self._transform = read_network(reader)

    def before(self, network_dim: int) -> Nnet1:
        """The steps, for a network that takes `network_dim` columns (0 for any number)."""
        source, options, transform = self._source, self._source.options, self._transform
        dim, rest = divmod(network_dim, len(options.splice) or 1)
        takes = f"{source.network.name} takes {network_dim} columns"
        if rest:
            raise InputError(f"{takes}, which is no multiple of the {len(options.splice)} frames to splice")
        layers = [splice_layer(list(options.splice))] if options.splice else []
        if options.shift:
            if len(options.shift) not in (dim, network_dim):
                raise InputError(f"the CMVN statistics have {len(options.shift)} columns, but {takes}")
            shift, scale = floats(options.shift), floats(options.scale)
            normalise = Layer(lambda g, x: g.op("Mul", g.op("Add", x, shift), scale))
            layers.insert(0 if len(shift) == dim else 1, normalise)
        if source.transform and transform.layers and dim and transform.output_dim != dim:
            gives = f"{source.transform.name} gives {transform.output_dim} columns"
            raise InputError(f"{gives}, but {source.network.name} takes {dim}")
        return Nnet1(transform.layers + layers, transform.input_dim or dim, network_dim)
