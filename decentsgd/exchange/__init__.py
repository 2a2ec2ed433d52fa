"""Mixing flat tensors between neighbours. Nothing here knows the update rule.

`mixer.py` cuts a tensor into pieces. For each piece, a wire in `wires/` decides what to send and what to do
with the answer, and `routes.py` takes it to the neighbour.
"""
