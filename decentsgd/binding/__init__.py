"""The private parts of Gossip."""
