"""Moves tensors between ranks, and knows nothing of graphs, schedules or update rules. Private."""
