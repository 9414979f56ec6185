"""The exceptions that calls raise."""

import re

import grpc


class Error(Exception):
    """A failed call. `code` is its gRPC status."""

    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN
    # Names the failed RPC in the server's log, if one was sent. Steps have the id of their stream.
    request_id: str | None = None
    # Whether gRPC or a proxy gave the status, which says nothing of what the server has done.
    _foreign = False


class InvalidArgument(Error, ValueError):
    """The request is malformed or past a limit. Sending it again cannot help."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class ResourceExhausted(Error):
    """The server is full. Try again later."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class Unavailable(Error):
    """The server cannot be reached, or is stopping."""

    code = grpc.StatusCode.UNAVAILABLE


class Unauthenticated(Error):
    """The server wants a token, or another one."""

    code = grpc.StatusCode.UNAUTHENTICATED


class PermissionDenied(Error):
    """Another owner opened the cache, or the server offers saved contexts only with a token."""

    code = grpc.StatusCode.PERMISSION_DENIED


class DeadlineExceeded(Error):
    """The call's timeout passed."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


class Cancelled(Error):
    """The call was cancelled, as when its client is closed."""

    code = grpc.StatusCode.CANCELLED


class NotFound(Error):
    """The cache is closed, has expired or belongs to another server; or no context has the name."""

    code = grpc.StatusCode.NOT_FOUND


class FailedPrecondition(Error):
    """The cache's layer does not hold what the call needs, or the server has nowhere to save."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class Aborted(Error):
    """Another change to the cache is under way or came first. This call changed nothing."""

    code = grpc.StatusCode.ABORTED


class AlreadyExists(Error):
    """A saved context has the name already."""

    code = grpc.StatusCode.ALREADY_EXISTS


class DataLoss(Error):
    """The saved context is damaged on disk. Any call on a cache opened from it may find that."""

    code = grpc.StatusCode.DATA_LOSS


class VerificationFailed(Error):
    """With `verify=True` and no report to say so in: the result is too far from the reference."""

    code = grpc.StatusCode.DATA_LOSS


class ServerError(Error):
    """Any other status, or a reply that breaks the protocol."""

    code = grpc.StatusCode.INTERNAL


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__() if kind is not VerificationFailed}
# How each of the server's own error messages ends.
_REQUEST_ID = re.compile(r" \[request \S+\]$")
_CODE_BY_NUMBER = {code.value[0]: code for code in grpc.StatusCode}


def from_rpc_error(failure: grpc.RpcError, address: str) -> Error:
    """For an RPC that this side has not cancelled. Any transport failure is Unavailable."""
    code, message = failure.code(), failure.details() or ""
    # A server that stops cancels what is left, and a proxy whose server has died resets the stream.
    # Only gRPC's wording separates that from the server's own INTERNAL, which is not retried.
    if code == grpc.StatusCode.CANCELLED or (
        code in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
        and ("RST_STREAM" in message or "Stream removed" in message)
    ):
        code, message = grpc.StatusCode.UNAVAILABLE, f"the call was cut off: {message}"
    error = from_status(code.value[0], message, address)
    error._foreign = not _REQUEST_ID.search(message)
    return error


def from_status(number: int, message: str, address: str) -> Error:
    code = _CODE_BY_NUMBER.get(number, grpc.StatusCode.UNKNOWN)
    message = message or code.name
    if code == grpc.StatusCode.UNAVAILABLE:
        message = f"attnd at {address} is unavailable: {message}"
    error = _BY_CODE.get(code, ServerError)(message)
    error.code = code
    return error
