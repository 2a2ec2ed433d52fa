"""Over TCP a large message moves only while both ends call MPI, so overlap needs its thread."""

import pytest

from launching import mpirun

# Between step() and the assertion the main thread never enters MPI.
SCRIPT = """
import time, torch, decentsgd
world = decentsgd.init(device="cpu")
model = torch.nn.Linear(2000, 2000, bias=False)
gossip = decentsgd.Gossip(model, overlap=True)
torch.nn.init.constant_(model.weight, world.rank)
gossip.step()
deadline = time.monotonic() + 60
while not gossip.bytes_sent and time.monotonic() < deadline:
    time.sleep(0.01)
assert gossip.bytes_sent == 16_000_000
assert model.weight.eq(world.rank).all()
gossip.finish()
assert model.weight.eq(0.5).all()
"""


@pytest.mark.openmpi
def test_an_exchange_completes_while_the_user_makes_no_call():
    tcp = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "lo"}
    job = mpirun(2, "-c", SCRIPT, env={**tcp, "DECENTSGD_SHARED_MEMORY": "0"})
    assert job.returncode == 0, job.stderr
