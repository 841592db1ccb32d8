"""Reads a file that a job carries in its params."""

from gpupool.protocol.conversation import from_base64, from_data_uri


def read_file(text: str, param: str) -> bytes:
    """Plain base64, or the data URI that a browser makes."""
    return from_data_uri(text, param) if ":" in text[:16] else from_base64(text, param)
