"""Choose one of a server's models, by its name or by its content. Both ends do."""

from collections.abc import Sequence
from dataclasses import dataclass

from bridge.errors import UnknownModelError
from bridge.rpc.generated import kaldi_bridge_pb2 as pb


@dataclass(frozen=True)
class ModelKey:
    """What a model must have; an empty field leaves it open. With neither name nor id, it is a server's only one."""

    name: str = ""
    id: str = ""
    precision: str = ""
    files: str = ""
    """What the id was taken from, for messages."""
    graph_id: str = ""

    def find(self, models: Sequence[pb.Model]) -> pb.Model:
        """The first that fits. The message of a failure follows the words "the server"."""
        if not (self.name or self.id) and len(models) != 1:
            raise UnknownModelError(f"holds {len(models)} models: name one of {_names(models)}")
        named = [model for model in models if self.name in ("", model.name)]
        if not (fitting := [model for model in named if self.id in ("", model.id)]):
            raise UnknownModelError(self._absence(models, named))
        if not (found := next((model for model in fitting if self.graph_id in ("", model.graph_id)), None)):
            raise UnknownModelError(f"holds {self.files or 'that network'} with another graph, as {_names(fitting)}")
        if self.precision not in ("", found.precision):
            raise UnknownModelError(f"runs {self.files or found.name} at {found.precision}, not {self.precision[:20]}")
        return found

    def _absence(self, models: Sequence[pb.Model], named: Sequence[pb.Model]) -> str:
        if not named:
            return f"has no model named {self.name[:200]!r}; it holds {_names(models)}"
        wanted = self.files or f"a model with the id {self.id[:200]!r}"
        if successor := next((model for model in named if self.name or self.id in model.replaced_ids), None):
            return f"no longer holds {wanted}: the content of {successor.name} changed"
        is_near = any(model.id.partition("+")[0] == self.id.partition("+")[0] for model in models)
        hint = " (it has that network, but not with the same feature transform)" if is_near else ""
        return f"does not hold {wanted}{hint}; it holds {_names(models)}"


def _names(models: Sequence[pb.Model]) -> str:
    return ", ".join(model.name for model in models)
