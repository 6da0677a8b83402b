"""Train and fine-tune language models on your own GPU, in runs that repeat exactly."""

import atexit
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpudrop.parallel.launch import end_the_others_if_failed as _end_the_others_if_failed

atexit.register(_end_the_others_if_failed)

if TYPE_CHECKING:
    from gpudrop._api import *  # noqa: F403
else:
    # The numerical libraries take a second to import, so the names load on first use and `--help` never waits.

    def __getattr__(name: str) -> object:
        # `from gpudrop import flags` asks here first, and must not load everything that imports `flags`.
        if name.isidentifier() and find_spec(f"gpudrop.{name}"):
            return import_module(f"gpudrop.{name}")
        api = import_module("gpudrop._api")
        public = {name: getattr(api, name) for name in ("__all__", *api.__all__)}
        globals().update(public)
        if name not in public:
            raise AttributeError(f"module 'gpudrop' has no attribute {name!r}")
        return public[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
