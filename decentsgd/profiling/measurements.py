"""What the profilers find. These are plain records, stored field by field in a plan file."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class LinkCost:
    """The cost of one kind of transfer: a message of s bytes takes `latency_s + cost_s_per_byte * s`."""

    latency_s: float
    cost_s_per_byte: float
    bandwidth_bytes_per_s: float
    saturation_bytes: int
    fit_r2: float
    fit_median_error_fraction: float
    sizes_bytes: tuple[int, ...]
    times_s: tuple[float, ...]

    def seconds(self, size_bytes: float) -> float:
        """The fitted time of one message."""
        return self.latency_s + self.cost_s_per_byte * size_bytes


@dataclass(frozen=True)
class NetworkProfile:
    """A neighbour exchange over MPI, and the all-reduce of `backend`, which is the one DDP uses."""

    ranks: int
    hosts: int
    backend: str
    exchange: LinkCost
    allreduce: LinkCost

    @property
    def links(self) -> dict[str, LinkCost]:
        """Both links, by the names that people see."""
        return {"exchange": self.exchange, f"all-reduce ({self.backend})": self.allreduce}


@dataclass(frozen=True)
class Layer:
    """One layer's share of a step, summed over its calls and without the layers listed inside it."""

    name: str
    kind: str
    calls: int
    forward_s: float
    backward_s: float
    parameter_bytes: int
    output_bytes: int


@dataclass(frozen=True)
class Gradient:
    """One parameter's gradient, complete `ready_s` after the forward pass began."""

    name: str
    dtype: str
    size_bytes: int
    ready_s: float


@dataclass(frozen=True)
class LayerProfile:
    """One training step of a model. `step_s` is forward, loss and backward, timed without any hook."""

    device: str
    sequential: bool
    parameter_shapes: dict[str, tuple[int, ...]]
    trainable_bytes: int
    step_s: float
    loss_s: float
    optimizer_s: float
    copy_s: float
    layers: tuple[Layer, ...]
    gradients: tuple[Gradient, ...]

    @property
    def values(self) -> int:
        """How many numbers are trained."""
        return sum(math.prod(self.parameter_shapes[each.name]) for each in self.gradients)

    @property
    def layer_sum_s(self) -> float:
        """The parts added up. Its distance from `step_s` is the profiler's error."""
        return sum(layer.forward_s + layer.backward_s for layer in self.layers) + self.loss_s

    @property
    def unprofiled(self) -> float:
        """The factor that takes the profiler's error out of a time that it measured."""
        return self.step_s / self.layer_sum_s if self.layer_sum_s else 1.0

    @property
    def compute_s(self) -> float:
        """A whole training step without communication."""
        return self.step_s + self.optimizer_s
