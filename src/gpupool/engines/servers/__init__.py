"""Language models that another server runs: one supervisor, one client, and a module for each backend."""
