"""Framing and multiplexing: many tasks' messages over one connection."""
