"""What a rank needs beside its parameters to go on in another's place: buffers, optimizers and `carry`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from decentsgd.comm import serialization
from decentsgd.engine import averaging, saving
from decentsgd.engine.engine import Engine
from decentsgd.engine.layout import untrained
from decentsgd.errors import InputError


def check_carry(carry: Any) -> None:
    if not isinstance(carry, Mapping | None):
        raise InputError(f'carry must be a dict such as {{"scheduler": scheduler}}, not {carry!r}')
    for name, each in (carry or {}).items():
        if not (isinstance(name, str) and hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise InputError(
                f"carry needs names for objects with state_dict and load_state_dict; {name!r} is not one"
            )
        try:
            serialization.encode(each.state_dict(), [])
        except InputError as error:
            raise InputError(f"carry[{name!r}] cannot be given to a newcomer: {error}") from None


class Belongings:
    def __init__(self, engine: Engine, optimizers: Sequence[Optimizer], carry: Mapping[str, Any]) -> None:
        self._engine, self._carry = engine, dict(carry)
        # A scheduler keeps the current rate in its optimizer.
        scheduled = (getattr(each, "optimizer", None) for each in carry.values())
        self._optimizers = [
            each for each in dict.fromkeys([*optimizers, *scheduled]) if isinstance(each, Optimizer)
        ]

    def facts(self) -> dict[str, list[str]]:
        """What must be equal on all ranks."""
        kinds = [
            f"{type(each).__name__} on {[len(group['params']) for group in each.param_groups]} tensors"
            for each in self._optimizers
        ]
        return {"optimizers": kinds, "carry": sorted(self._carry)}

    def state_dict(self) -> dict[str, Any]:
        """Its tensors are not copies."""
        return {
            "facts": self.facts(),
            "untrained": {name: tensor.detach() for name, tensor in self._untrained().items()},
            "optimizers": [each.state_dict() for each in self._optimizers],
            "master_weights": sorted(self._engine.masters.keys),
            "latest": self.latest(),
        }

    def latest(self) -> dict[str, Any]:
        """The part that is small, and must be of the very step."""
        groups = (group for each in self._optimizers for group in each.param_groups)
        return {
            "groups": [{key: value for key, value in group.items() if key != "params"} for group in groups],
            "carry": {name: each.state_dict() for name, each in self._carry.items()},
        }

    def require_fit(self, state: dict[str, Any]) -> None:
        for name, own in self.facts().items():
            if state["facts"][name] != own:
                raise InputError(
                    f"the state was saved with the {name} {state['facts'][name]}, but this Gossip has {own}"
                )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self._untrained()
        for name, values in state["untrained"].items():
            if name not in own or own[name].shape != values.shape:
                raise InputError(
                    f"the state is another model's: this one has no {name} of {list(values.shape)}"
                )
            averaging.assign(own[name], values)
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self._engine.masters.keys.update(state["master_weights"])
        self.load_latest(state["latest"])

    def load_latest(self, latest: dict[str, Any]) -> None:
        for name, each in self._carry.items():
            each.load_state_dict(latest["carry"][name])
        groups = (group for each in self._optimizers for group in each.param_groups)
        for group, saved in zip(groups, latest["groups"], strict=True):
            for key, value in saved.items():
                is_tensor = isinstance(group.get(key), Tensor)
                group[key] = saving.copied(value, group[key].device if is_tensor else None)

    def _untrained(self) -> dict[str, Tensor]:
        return untrained(self._engine.model.module, self._engine.model.trained)
