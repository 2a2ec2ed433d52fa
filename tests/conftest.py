"""Runs tests on several ranks, and skips what this machine lacks.

A test marked `ranks` runs on a sub-communicator of one MPI launch, and one marked `virtual` inside
`simulate`. Its argument `comm` is the communicator or the group.
"""

import gc
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from launching import is_open_mpi


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def on_ranks(item):
    return item.get_closest_marker("ranks") is not None


def sleeping_barrier():
    """Ranks that sit a test out must leave the cores to those that run it."""
    request = world().Ibarrier()
    while not request.Test():
        time.sleep(0.005)


def pytest_sessionstart(session):
    gc.disable()  # until all is imported
    if session.config.getoption("--with-mpi"):
        import decentsgd

        decentsgd.init(device="cpu")
        if world().rank > 0:  # one report is enough; failures go to stderr
            reporter = session.config.pluginmanager.get_plugin("terminalreporter")
            reporter._tw._file = open(os.devnull, "w")  # noqa: SIM115


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    """Each collection of garbage, and the exit, would otherwise walk through all of torch's objects."""
    gc.freeze()
    gc.enable()


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("comm", marker.args, indirect=True, ids=lambda size: f"{size}ranks")
    if marker := metafunc.definition.get_closest_marker("virtual"):
        metafunc.parametrize("comm", marker.args, ids=lambda size: f"{size}virtual")


def pytest_collection_modifyitems(items):
    for item in items:
        if on_ranks(item):
            item.add_marker(pytest.mark.mpi)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
    if item.get_closest_marker("openmpi") and not is_open_mpi():
        pytest.skip("needs Open MPI; `make test-openmpi` runs it")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if on_ranks(pyfuncitem) and not pyfuncitem.funcargs["comm"]:
        return True  # this rank is not in the sub-communicator
    if pyfuncitem.get_closest_marker("virtual"):
        import decentsgd

        arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
        decentsgd.simulate(
            lambda world: pyfuncitem.obj(**arguments | {"comm": world.group}), arguments["comm"]
        )
        return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and on_ranks(item):  # the other ranks would wait for this one
        item.config.pluginmanager.get_plugin("capturemanager").suspend_global_capture()
        print(f"\nFAILED on rank {world().rank}: {item.nodeid}\n{report.longrepr}", file=sys.stderr)
        print(report.capstdout, report.capstderr, file=sys.stderr, flush=True)
        time.sleep(0.3)
        world().Abort(1)
    return report


@pytest.fixture
def comm(request):
    from mpi4py import MPI

    if request.param > world().size:
        pytest.skip(f"needs {request.param} ranks")
    sleeping_barrier()
    comm = world().Split(0 if world().rank < request.param else MPI.UNDEFINED)
    yield comm
    sleeping_barrier()
    if comm:
        comm.Free()


@pytest.fixture
def shared_path():
    """One temporary folder for all ranks."""
    sleeping_barrier()
    path = Path(world().bcast(tempfile.mkdtemp() if world().rank == 0 else None))
    yield path
    sleeping_barrier()
    if world().rank == 0:
        shutil.rmtree(path)
