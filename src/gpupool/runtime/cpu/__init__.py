"""The tuned CPU path: a small C kernel library, and the modules built on it."""
