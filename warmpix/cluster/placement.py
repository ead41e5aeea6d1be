"""Which shard owns a key: rendezvous hashing."""

from blake3 import blake3


def ranking(key: str, count: int) -> list[int]:
    """Shards by their claim to `key`: first its owner, then who stands in when that is lost.

    A shard's score does not depend on `count`. So a new shard takes keys only for itself, and a
    lost one's keys are spread over all the others.
    """
    digest = blake3(key.encode(errors="replace")).digest(8 * count)
    scores = [digest[at : at + 8] for at in range(0, len(digest), 8)]
    return sorted(range(count), key=scores.__getitem__, reverse=True)
