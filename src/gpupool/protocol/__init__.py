"""Typed tasks, events and frames, and the request schemas that become tasks."""
