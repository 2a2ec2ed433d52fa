"""Gossip inside other frameworks' training loops. Each module needs the extra of its name."""
