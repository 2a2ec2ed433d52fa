"""Ranks that find each other at a meeting point, and may come and go. It needs no launcher, and no torch."""
