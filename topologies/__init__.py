"""The six graphs of the MATCHA paper, as data files."""
