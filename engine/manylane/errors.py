"""Every error that Manylane raises on purpose."""


class ManylaneError(Exception):
    """The base of all of Manylane's errors."""


class ModelError(ManylaneError):
    """The model is damaged, inconsistent, or past a stated limit."""


class UnsupportedError(ManylaneError):
    """The model is valid but needs something that Manylane does not have."""


class InputError(ManylaneError):
    """A request's tensors do not fit the network."""


class UsageError(ManylaneError):
    """The interface was called in a way that it does not allow."""


class OverloadedError(ManylaneError):
    """A queue or a memory budget has no room for the request."""


class DeadlineError(ManylaneError, TimeoutError):
    """The request's timeout passed before it had finished."""


class InternalError(ManylaneError):
    """A bug in the engine. Its `__cause__` is the exception that gave it away, if there was one."""
