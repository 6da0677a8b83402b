"""Stream capture: which streams take part in one, what they may not do, and the calls that they record."""

from dataclasses import dataclass, field

from .errors import EmulatorError


@dataclass(eq=False)
class Capture:
    origin: object
    # Each call is a stream, then one of "submit" with work, or "record" or "follow" with a captured mark.
    calls: list = field(default_factory=list)
    seen: dict = field(default_factory=dict)  # by member: the last call of each member that it follows
    broken: bool = False
    invalidated: bool = False  # by a call that was made to fail

    @property
    def kernels(self):
        return sum(verb == "submit" and subject.kind != "forget" for _, verb, subject in self.calls)

    def add(self, stream, verb, subject):
        self.calls.append((stream, verb, subject))
        if verb == "submit" or stream not in self.seen:
            self.seen.setdefault(stream, {})[stream] = len(self.calls)


@dataclass(eq=False)
class CapturedMark:
    """What an event holds when it is recorded in a capture. It means nothing outside that capture."""

    capture: Capture
    seen: dict


def _illegal(detail):
    return EmulatorError("illegal during capture", detail)


class Captures:
    def __init__(self, legacy):
        self._legacy = legacy
        self.members = []  # the streams that are capturing

    def begin(self, stream):
        if stream is self._legacy or stream.capture:
            raise _illegal("this stream cannot begin a capture")
        self._join(stream, Capture(stream, seen={stream: {}}))

    def end(self, stream):
        capture = stream.capture
        if not capture or capture.origin is not stream:
            raise _illegal("this stream did not begin a capture")
        for member in capture.seen:
            member.capture = None
            self.members.remove(member)
        if capture.invalidated:
            return capture
        if capture.broken:
            raise _illegal("an earlier fault has spoiled the capture")
        for member, seen in capture.seen.items():
            if capture.seen[stream].get(member, 0) < seen.get(member, 0):
                raise _illegal(
                    f"{member.name} joined the capture, and the end of its part was never waited for"
                )
        return capture

    def record(self, stream):
        mark = CapturedMark(stream.capture, dict(stream.capture.seen[stream]))
        stream.capture.add(stream, "record", mark)
        return mark

    def follow(self, stream, mark):
        """A wait by a stream that is capturing, or for a captured event, which draws the stream in."""
        if not isinstance(mark, CapturedMark):
            self.refuse("a wait for an event recorded outside the capture", stream)
        capture = mark.capture
        if capture.origin.capture is not capture or stream.capture not in (None, capture):
            self._spoil(capture, stream.capture)
            raise _illegal(
                "a wait for an event that was last recorded in another capture, or in one that is over"
            )
        if stream is self._legacy:
            self.refuse("a use of the default stream", capture.origin)
        if not stream.capture:
            self._join(stream, capture)
        capture.add(stream, "follow", mark)
        seen = capture.seen[stream]
        for member, call in mark.seen.items():
            seen[member] = max(seen.get(member, 0), call)

    def refuse(self, what, stream=None):
        """Fails if the stream, or with none given any stream, is capturing."""
        if captures := [member.capture for member in self.members if stream in (None, member)]:
            self._spoil(*captures)
            raise _illegal(f"{what} cannot be part of a graph")

    def refuse_default(self, stream):
        """The default stream stands for every blocking one too."""
        if stream is self._legacy:
            for member in self.members:
                if member.blocking:
                    self.refuse("a use of the default stream", member)

    def refuse_captured(self, what, mark):
        if isinstance(mark, CapturedMark):
            self._spoil(mark.capture)
            raise _illegal(f"{what} cannot be for an event last recorded in a capture")

    def _join(self, stream, capture):
        stream.capture = capture
        self.members.append(stream)

    @staticmethod
    def _spoil(*captures):
        for capture in filter(None, captures):
            capture.broken = True
