"""What a program has asked of the card, counted."""

import copy
from collections import Counter
from dataclasses import dataclass, field

from .work import DOWNLOAD, UPLOAD


@dataclass
class Stats:
    """Launches, products and copies count when they are submitted, and again at each launch of their graph."""

    launches: Counter = field(default_factory=Counter)  # by demangled name, without the parameters
    executed: Counter = field(default_factory=Counter)  # the launches whose bodies ran, by lowered name
    gemms: int = 0
    graph_launches: int = 0
    graphs_made: int = 0
    graph_kernels: int = 0  # in the live graphs, with their products and copies
    peak_graph_kernels: int = 0
    waits: int = 0
    allocations: int = 0
    live_bytes: int = 0
    peak_bytes: int = 0
    pinned_bytes: int = 0
    peak_pinned_bytes: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0

    def reset(self):
        live, pinned, kernels = self.live_bytes, self.pinned_bytes, self.graph_kernels
        self.__init__(live_bytes=live, peak_bytes=live, pinned_bytes=pinned, peak_pinned_bytes=pinned)
        self.graph_kernels = self.peak_graph_kernels = kernels

    def count(self, work):
        if work.kind == "kernel":
            self.launches[work.name] += 1
        elif work.kind == "product":
            self.gemms += 1
        elif work.kind == UPLOAD:
            self.uploaded_bytes += work.nbytes
        elif work.kind == DOWNLOAD:
            self.downloaded_bytes += work.nbytes

    def as_dict(self):
        return copy.deepcopy(vars(self))
