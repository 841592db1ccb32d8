"""What differs by platform: signals, sockets and the lives of child processes."""
