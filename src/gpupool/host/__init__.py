"""The machine that we run on: its signals, sockets, memory, logs, services and child processes."""
