"""Which shard of a sharded cache holds which positions of a layer.

Causality, windows and ALiBi need a server's keys to be consecutive. So a layer is cut into runs of
consecutive positions, each a sequence of its own to its server. Every run costs a copy of the
queries and of the result, so runs lengthen with the layer, and their number grows as its logarithm.
"""

from dataclasses import dataclass, replace

# How far a shard may always get ahead of the emptiest one.
_MIN_LEAD = 256


@dataclass(frozen=True)
class Segment:
    shard: int
    # Which of the shard's caches holds it: the number of the layer's earlier segments there.
    cache_index: int
    start: int
    end: int


def length(segments: list[Segment]) -> int:
    return segments[-1].end if segments else 0


def extended(segments: list[Segment], count: int, shards: int, first_shard: int) -> list[Segment]:
    """With `count` more positions. Many are split evenly, and a few continue the last segment."""
    segments, position = list(segments), length(segments)
    end = position + count
    loads = [sum(s.end - s.start for s in segments if s.shard == i) for i in range(shards)]
    share, lead = -(-end // shards), max(_MIN_LEAD, position // (2 * shards))
    shard = segments[-1].shard if segments else first_shard
    while position < end:
        limit = max(share, min(loads) + lead)
        if loads[shard] >= limit:
            shard = loads.index(min(loads))
        stop = min(end, position + limit - loads[shard])
        if segments and segments[-1].shard == shard:
            segments[-1] = replace(segments[-1], end=stop)
        else:
            cache_index = sum(segment.shard == shard for segment in segments)
            segments.append(Segment(shard, cache_index, position, stop))
        loads[shard] += stop - position
        position = stop
    return segments


def truncated(segments: list[Segment], n: int) -> list[Segment]:
    return [replace(s, end=min(s.end, n)) for s in segments if s.start < n]
