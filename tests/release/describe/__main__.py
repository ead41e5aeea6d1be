import json

from tests.release.describe import PARTS, describe
from tests.release.install import check_origin

surface = {part: describe(part) for part in PARTS}
check_origin()
print(json.dumps(surface))
