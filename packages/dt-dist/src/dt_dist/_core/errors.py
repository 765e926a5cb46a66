"""The package's own error. ``RankError`` is in ``rank_errors``."""


class TensorMismatchError(RuntimeError):
    """The ranks passed tensors that do not agree. All ranks raise it, and the group stays usable."""
