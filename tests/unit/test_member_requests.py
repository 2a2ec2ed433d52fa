"""What callbacks ask for, among members that come and go."""

from types import SimpleNamespace

from decentsgd.integrations._shared.members import MemberRequests

STOP, SAVE = 1, 2


def test_one_members_request_waits_for_a_step_that_all_foresee_and_then_stands():
    gathered = []
    gossip = SimpleNamespace(steps=3, gather=lambda mine: gathered.append(gossip.steps) or [mine, SAVE])
    requests = MemberRequests(gossip, periods=[5], last_step=100)
    assert requests.settle(STOP) == 0
    gossip.steps = 5
    assert requests.settle(0) == STOP | SAVE
    assert requests.settle(STOP) == STOP  # at the end of this rank's own epoch
    assert gathered == [5]
