"""The base of every error that is meant for a user's eyes."""


class GpupoolError(Exception):
    """A failure whose message is one line that names the cause and the fix."""


class ModelError(GpupoolError):
    """A model cannot be fetched or loaded: it is missing, gated, damaged or too large."""


class AccessError(ModelError):
    """This machine's token may not read a model, though another machine's might."""


def one_line(error: object) -> str:
    """Another library's words, fit to be quoted in a message of ours."""
    return " ".join(str(error).split())
