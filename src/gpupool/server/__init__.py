"""The server: it holds clients and workers' links, and dispatches between them over a bus."""
