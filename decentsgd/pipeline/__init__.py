"""Pipeline parallelism: a model cut into stages, one a rank."""

from decentsgd.pipeline import backend as backend  # registers itself with torch
from decentsgd.pipeline.link import Link
from decentsgd.pipeline.p2p import (
    recv_backward,
    recv_forward,
    recv_tensor_meta,
    send_backward,
    send_backward_recv_forward,
    send_forward,
    send_forward_recv_backward,
    send_tensor_meta,
)
from decentsgd.pipeline.pipeline import Pipeline

__all__ = [
    "Link",
    "Pipeline",
    "recv_backward",
    "recv_forward",
    "recv_tensor_meta",
    "send_backward",
    "send_backward_recv_forward",
    "send_forward",
    "send_forward_recv_backward",
    "send_tensor_meta",
]
