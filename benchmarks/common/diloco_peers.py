"""DiLoCo as contenders: the baseline of `train`, and torchft's."""

import logging
import socket
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.common.contenders import Contender, all_reduce_bytes, model_bytes
from benchmarks.common.hosts import on_a_test_host


class DiLoCo(Contender):
    """What `train --algorithm diloco` runs, on MPI. It is a peer, so it does not count as ours."""

    def __init__(self, *, period: int, lr: float, momentum: float, bits: int = 32) -> None:
        self.family = "DiLoCo" if bits == 32 else f"{bits}-bit DiLoCo"
        self.setting = f"period {period}"
        self.period, self.lr, self.momentum, self.bits = period, lr, momentum, bits

    def start(self, model: nn.Module) -> None:
        from decentsgd import Gossip, algorithms

        super().start(model)
        rule = algorithms.DiLoCo(self.period, self.lr, self.momentum, self.bits)
        self.outer = Gossip(model, algorithm=rule, timeout=120)

    def communicate(self) -> None:
        self.outer.step()

    def payload(self, steps: int) -> float:
        return self.outer.bytes_sent

    def close(self) -> None:
        self.outer.close()
        super().close()


class TorchftDiLoCo(Contender):
    """torchft's DiLoCo on gloo, in float32: its quantized all-reduce needs a GPU."""

    family = "torchft DiLoCo"
    needs = "torchft"

    def __init__(self, *, period: int, lr: float, momentum: float) -> None:
        self.setting = f"period {period}"
        self.period, self.lr, self.momentum = period, lr, momentum

    def start(self, model: nn.Module) -> None:
        if not on_a_test_host():
            raise RuntimeError("torchft's servers listen on every address, so it runs on test hosts only")
        import torchft
        from torchft import local_sgd
        from torchft.coordination import LighthouseServer

        super().start(model)
        logging.getLogger("torchft").setLevel(logging.WARNING)
        self.parts, host, size = ExitStack(), socket.gethostname(), dist.get_world_size()
        address: list[str | None] = [None]
        if dist.get_rank() == 0:
            # Ranks that share two cores can miss heartbeats, and the quorum would go on without them.
            lighthouse = LighthouseServer("0.0.0.0:0", min_replicas=size, heartbeat_timeout_ms=60_000)
            self.parts.callback(lighthouse.shutdown)
            address = [lighthouse.address()]
        dist.broadcast_object_list(address)
        self.store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        self.manager = torchft.Manager(
            torchft.ProcessGroupGloo(),
            model.load_state_dict,
            model.state_dict,
            min_replica_size=size,
            use_async_quorum=False,
            init_sync=False,
            rank=0,  # within its replica, which is this one process
            world_size=1,
            store_addr=host,
            store_port=self.store.port,
            lighthouse_addr=address[0],
            replica_id=f"rank{dist.get_rank()}",
            hostname=host,
        )
        self.parts.callback(self.manager.shutdown)
        self.manager.start_quorum()  # connects the ranks, which is no part of training
        outer = torch.optim.SGD(model.parameters(), self.lr, self.momentum, nesterov=True)
        self.parts.enter_context(local_sgd.DiLoCo(self.manager, [model], self.optimizer, outer, self.period))

    def payload(self, steps: int) -> float:
        return steps // self.period * all_reduce_bytes(model_bytes(self.model), dist.get_world_size())

    def close(self) -> None:
        dist.barrier()  # the others may still need the lighthouse
        self.parts.close()
        super().close()
