"""What a call of the SDK can raise."""

from collections.abc import Sequence

from gpupool.errors import GpupoolError
from gpupool.protocol.batches import LineError


class RequestError(GpupoolError):
    """A request got no useful answer."""

    def __init__(self, message: str, *, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing  # the same request may work later


class UnreachableError(RequestError):
    """No connection could be made, so the request was never sent."""


class RefusedError(RequestError):
    """The server answered with an error."""

    def __init__(
        self,
        message: str,
        status: int = 0,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
        *,
        passing: bool = False,
    ) -> None:
        super().__init__(message, passing=passing)
        self.status = status
        self.code = code  # None when something in front of the server answered
        self.param = param  # the request's field at fault
        self.retry_after = retry_after  # seconds


class JobFailedError(GpupoolError):
    """Work ended with no result: it failed, or was cancelled."""

    def __init__(self, message: str, code: str | None = None, job_id: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.job_id = job_id  # None for a direct call


class BadBatchError(GpupoolError):
    """A batch was not started, because of faults in its file."""

    def __init__(self, message: str, errors: Sequence[LineError] = ()) -> None:
        super().__init__(message)
        self.errors = errors


class WaitTimeoutError(GpupoolError, TimeoutError):
    """A wait ran out of time. The job or batch goes on, and can be waited for again."""

    def __init__(self, message: str, id: str = "") -> None:
        super().__init__(message)
        self.id = id
