"""The server's state: one SQL database, its tables and their migrations."""
