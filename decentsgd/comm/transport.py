"""Where the ranks keep their models, and from that, how the tensors on their GPUs travel."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import torch

from decentsgd.comm import devices
from decentsgd.comm.carriers import Carrier, Nccl, Staging
from decentsgd.comm.channel import Channel
from decentsgd.comm.environment import switch
from decentsgd.comm.stream_worker import StreamWorker
from decentsgd.comm.worker import Worker


class _GpuReport(NamedTuple):
    """What a rank with a GPU tells the others."""

    gpu: str | None
    objection: str | None


class Transport:
    """Collective to construct. `places` are the devices that hold this rank's model."""

    def __init__(self, channel: Channel, tag: int, places: Iterable[torch.device], nccl: bool = True) -> None:
        self._channel, self._tag, self._may_use_nccl = channel, tag, nccl
        self._places = set(places)
        self._gpus = [place for place in self._places if place.type == "cuda"]
        reports = channel.gather(self._report(), "at start-up")
        #: Whether any rank has a GPU. All then use the pieces and the arithmetic that suit one.
        self.has_gpus = any(reports.values())
        #: How the tensors of GPUs travel and why, in words. None without a GPU, or without another rank.
        self.route: str | None = None
        self._carriers: dict[torch.device, Carrier] = {}
        self._on_nccl = False
        if not self.has_gpus or channel.size == 1:
            return
        if channel.group.in_one_process:
            self.route = "copies on the GPU, because the ranks are virtual"
        elif objection := _objection({channel.job_ranks[rank]: report for rank, report in reports.items()}):
            way = "staged through pinned host memory" if channel.stages_cuda else "CUDA-aware MPI"
            self.route = f"{way}, because {objection}"
        else:
            self.route, self._on_nccl = "NCCL, because each rank has a GPU of its own", True
            self._carriers[self._gpus[0]] = Nccl(channel, tag, self._gpus[0])

    def carrier(self, gpu: torch.device) -> Carrier:
        if gpu not in self._carriers:
            channel, tag = self._channel, self._tag
            self._carriers[gpu] = (
                Staging(channel, tag, gpu)
                if channel.stages_cuda and gpu.type == "cuda"
                else Carrier(channel, tag)
            )
        return self._carriers[gpu]

    def worker(self) -> Worker:
        """What runs an exchange beside the compute."""
        group = self._channel.group
        if not self._gpus or group.in_one_process:  # virtual ranks copy for each other, so share a stream
            return group.worker()
        return StreamWorker(self._gpus, None if self._on_nccl else group.worker())

    def close(self) -> None:
        for carrier in self._carriers.values():
            carrier.close()

    def _report(self) -> _GpuReport | None:
        if not self._gpus:
            return None
        gpu = devices.nccl_identity(self._gpus[0])
        objections = {
            "NCCL cannot survive a dead rank": self._channel.survive,
            "the method reads the values on the host": not self._may_use_nccl,
            "DECENTSGD_NCCL is 0": switch("DECENTSGD_NCCL") is False,
            "DECENTSGD_STAGING is set": switch("DECENTSGD_STAGING") is not None,
            "a model lies on several devices": len(self._places) > 1,
            "this PyTorch has no NCCL": gpu is None,
            "another NCCL group could deadlock with ours unless NCCL_LAUNCH_ORDER_IMPLICIT is 1": (
                gpu is not None and _meets_other_groups(self._channel)
            ),
        }
        return _GpuReport(gpu, next((text for text, holds in objections.items() if holds), None))


def _meets_other_groups(channel: Channel) -> bool:
    """Whether this rank is on NCCL with other ranks than these, as under DDP or FSDP inside a site.

    Such a group is busy during the compute, and NCCL does not promise that the kernels of two run together.
    """
    from decentsgd.comm.torch_dist.process_group import nccl_groups

    others = [ranks for ranks in nccl_groups() if len(ranks) > 1 and ranks != set(channel.job_ranks)]
    return bool(others) and os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") != "1"


def _objection(reports: dict[int, _GpuReport | None]) -> str | None:
    """Why these ranks cannot use NCCL."""
    owners: dict[str | None, int] = {}
    for rank, report in reports.items():
        if report is None:
            return f"rank {rank} has no GPU"
        if report.objection:
            return report.objection
        if (owner := owners.setdefault(report.gpu, rank)) != rank:
            return f"ranks {owner} and {rank} share a GPU"
    return None
