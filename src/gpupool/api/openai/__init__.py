"""OpenAI's routes and reply shapes."""
