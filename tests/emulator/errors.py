"""The one exception that the emulator raises."""


class EmulatorError(Exception):
    """Something that a real GPU would refuse, or would get wrong in silence.

    It is not a RuntimeError, so that code which handles CUDA's own errors cannot swallow it.
    """

    def __init__(self, kind, detail, *, kernel=None, block=None, thread=None):
        self.kind, self.kernel, self.block, self.thread = kind, kernel, block, thread
        place = [f" in {kernel}"] if kernel else []
        place += [f"{name} {index}" for name, index in [("block", block), ("thread", thread)] if index]
        super().__init__(f"{kind}{', '.join(place)}: {detail}")
