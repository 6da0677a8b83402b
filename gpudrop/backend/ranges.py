"""Sets of whole numbers, as ranges that are in order and do not touch."""

Ranges = tuple[range, ...]


def without(ranges: Ranges, *holes: range) -> Ranges:
    for hole in filter(None, holes):
        sides = (
            (range(one.start, min(one.stop, hole.start)), range(max(one.start, hole.stop), one.stop))
            for one in ranges
        )
        ranges = tuple(side for pair in sides for side in pair if side)
    return ranges


def union(*parts: range) -> Ranges:
    found: list[range] = []
    for part in sorted(filter(None, parts), key=lambda part: part.start):
        if found and part.start <= found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, part.stop))
        else:
            found.append(part)
    return tuple(found)


def covers(ranges: Ranges, part: range) -> bool:
    return not any(without((part,), *ranges))
