"""Gossip between ranks that each step at their own pace. `gossip.py` has the public class."""
