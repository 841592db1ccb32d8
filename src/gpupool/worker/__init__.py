"""The worker: it links to a server, and runs each loaded model in a child process."""
