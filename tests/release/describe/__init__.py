"""Describes the public surface of whichever warmpix is imported, in parts that are plain JSON."""

import json

from tests.release.describe import commands, derived, library, service, settings
from tests.release.environment import only_settings

PARTS = {
    "library": library.describe_core,
    "loader": library.describe_loader,
    "deployment": library.describe_deployment,
    "keys": derived.describe_keys,
    "random_boxes": derived.describe_boxes,
    "settings": settings.describe,
    "commands": commands.describe,
    "service": service.describe,
    "refusals": service.describe_refusals,
    "cluster": service.describe_cluster,
}
NEEDS = {"loader": "torch", "deployment": "ray", "cluster": "ray"}


def describe(part):
    with only_settings():
        return json.loads(json.dumps(PARTS[part](), sort_keys=True))
