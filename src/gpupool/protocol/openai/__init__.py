"""OpenAI's request bodies, and how each becomes a task."""
