"""The bodies of OpenAI's Files and Batch APIs, and of our additions to them. Times are Unix seconds.

POST   /v1/files                 a form with `file` and `purpose` ("batch" or "user_data") -> `File`
GET    /v1/files                 `?purpose=&order=&limit=&after=` -> `Page[File]`
GET    /v1/files/{id}            -> `File`
GET    /v1/files/{id}/content    its bytes
DELETE /v1/files/{id}            -> `Deleted`
POST   /v1/batches               `BatchRequest` -> `Batch`, "failed" with `errors` if any line is bad.
                                 It takes an `Idempotency-Key` header
GET    /v1/batches               `?limit=&after=`, newest first -> `Page[Batch]`
GET    /v1/batches/{id}          -> `Batch`
POST   /v1/batches/{id}/cancel   -> `Batch`

Our additions, beside `Batch.gpupool`:

GET    /v1/batches/{id}/results  a `ResultLine` for each line that has ended so far, in the input's order
POST   /v1/batches/{id}/retry    queues its failed and cancelled lines again -> the same `Batch`
DELETE /v1/batches/{id}          erases a batch that has ended, but not its files -> `Deleted`
"""

from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from gpupool.protocol.jobs import JobError

T = TypeVar("T")

Endpoint = Literal[
    "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank", "/v1/images/generations"
]
BatchStatus = Literal["failed", "in_progress", "finalizing", "completed", "cancelling", "cancelled"]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class File(Struct, frozen=True, kw_only=True):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class Deleted(Struct, frozen=True):
    id: str
    object: Literal["file", "batch"]
    deleted: bool = True


class Page(Struct, Generic[T], frozen=True, kw_only=True):
    object: Literal["list"] = "list"
    data: list[T]
    first_id: str | None = None
    last_id: str | None = None
    has_more: bool = False

    @classmethod
    def of(cls, data: list[T], ids: list[str], has_more: bool) -> "Page[T]":
        return cls(
            data=data, first_id=ids[0] if ids else None, last_id=ids[-1] if ids else None, has_more=has_more
        )


class BatchRequest(Struct, frozen=True, omit_defaults=True):
    """Run each line of an uploaded file."""

    input_file_id: Annotated[str, Meta(max_length=128)]
    endpoint: Endpoint
    completion_window: Annotated[str, Meta(pattern=r"^\w{1,16}$")] | None = None  # echoed: none expires
    metadata: Metadata | None = None


class LineError(Struct, frozen=True):
    code: str
    message: str
    param: str | None
    line: int | None  # from 1, blank lines counted. None: the file as a whole


class RequestCounts(Struct, frozen=True):
    total: int
    completed: int
    failed: int


class Progress(Struct, frozen=True):
    queued: int
    running: int
    cancelled: int
    estimated_seconds_left: float | None  # once some line has finished
    waiting_reason: str | None  # why no line runs now


class Batch(Struct, frozen=True, kw_only=True):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: Endpoint
    model: str | None
    input_file_id: str
    completion_window: str
    status: BatchStatus
    errors: Page[LineError] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    expires_at: None = None
    request_counts: RequestCounts
    metadata: dict[str, str] | None = None
    gpupool: Progress

    @property
    def ended(self) -> bool:
        return self.status in ("failed", "completed", "cancelled")


class LineResponse(Struct, frozen=True):
    status_code: int
    request_id: str
    body: Any


class ResultLine(Struct, frozen=True):
    """A line of an output file, which has a `response`, or of an error file, which has an `error`."""

    id: str
    custom_id: str
    response: LineResponse | None
    error: JobError | None
