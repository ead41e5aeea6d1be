"""One device-resident blob of decoded images. Knows nothing of JPEG or HTTP."""

from warmpix.cache.cache import Cache
from warmpix.cache.entry import Entry
from warmpix.cache.policies import Policy, make_policy

__all__ = ["Cache", "Entry", "Policy", "make_policy"]
