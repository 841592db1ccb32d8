"""The native language-model engine: from a task to the runtime's requests, and back to events."""
