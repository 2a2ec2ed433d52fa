"""Measure the network and the model, and plan messages and stages from the measurements."""
