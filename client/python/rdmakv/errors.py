"""An exception class for each kind of failure. Misses and unmet conditions are not failures."""


class Error(Exception):
    """The base of them all. A write that raises was not applied, unless its class says so."""

    status = 0  # the number in enum rkv_status
    # From a batch of puts: the keys that it stored, and those that it may have stored.
    stored: list[str | bytes] | None = None
    unknown: list[str | bytes] | None = None


class InvalidError(Error, ValueError):
    """A bad key, argument or address, or a client that is closed."""

    status = 4


class TensorMismatchError(InvalidError):
    """The value is not tensors of the type, shape and nesting that were asked for."""


class TooLargeError(Error, ValueError):
    """A value over the limit, or over what this server can ever hold."""

    status = 5


class BufferTooSmallError(Error, ValueError):
    """The value does not fit where it was to go."""

    status = 6


class FullError(Error):
    """The server's memory or disk is full."""

    status = 7


class TimedOutError(Error, TimeoutError):
    """The call's time ran out."""

    status = 8


class UnavailableError(Error, ConnectionError):
    """There is no connection, or the key's shard has no primary that can serve. Try again."""

    status = 9


class OutcomeUnknownError(Error):
    """A write may have been applied: its reply was lost or late, or its client was closed."""

    status = 10


class UnsupportedError(Error):
    """Not on this server, transport or machine."""

    status = 11


class NotANumberError(Error, ValueError):
    """A counter is not a 64-bit decimal integer, or would overflow."""

    status = 12


class BusyError(Error):
    """A queue is at its limit, or a cluster is moving slots; try again later."""

    status = 13


class NoResourcesError(Error):
    """Out of memory, locked memory or descriptors."""

    status = 14


class DeniedError(Error, PermissionError):
    """The secret is wrong or missing, or does not permit this."""

    status = 15


class ProtocolError(Error):
    """The peer broke the protocol."""

    status = 16


class DeviceError(Error):
    """A disk or device failed."""

    status = 17


class CorruptError(Error):
    """Stored data failed its checksum."""

    status = 18
    key: bytes | None = None  # from a scan: the key whose value is damaged, which it has passed


class ForkedError(Error):
    """The scan or AsyncClient belongs to the parent process."""

    status = 19


class AbandonedError(Error):
    """The client was closed during a read. A write raises OutcomeUnknownError instead."""

    status = 20


class WrongShardError(Error):
    """The address reaches one server and the key is another's, or static shards disagree."""

    status = 21


class WrongTypeError(Error):
    """The key holds a hash where a string is wanted, or the reverse."""

    status = 22
    key: bytes | None = None  # from a scan: the key that holds a hash, which it has passed


_CLASSES = {kind.status: kind for kind in Error.__subclasses__()}


def _from_status(status: int, message: str) -> Error:
    error = _CLASSES.get(status, Error)(message)
    error.status = status
    return error
