"""The errors that gpudrop raises on purpose. Each message names the cause."""


class GpudropError(Exception):
    """The base of every error below."""


class InputError(GpudropError, ValueError):
    """An argument, a setting or a file cannot be used."""


class ReplayError(InputError):
    """A ticket does not describe the forward that it was asked to replay."""


class SnapshotError(InputError):
    """A snapshot cannot be taken now, or does not belong to this trainer."""


class StateError(GpudropError, RuntimeError):
    """A call came at the wrong time, such as a backward after the weights changed."""


class NonFiniteError(GpudropError, FloatingPointError):
    """A loss, a gradient or a dropout value is NaN or infinite."""


class DeviceError(GpudropError, RuntimeError):
    """The GPU, its driver or one of its libraries is missing or failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device could not provide a buffer."""
