"""Checks a running service as a new user would: python .ci/smoke.py PORT"""

import io
import re
import sys
import time

import httpx
import numpy as np
from PIL import Image


def wait_until_ready(http: httpx.Client) -> None:
    for _ in range(600):
        try:
            http.get("/readyz").raise_for_status()
            return
        except httpx.HTTPError:
            time.sleep(0.1)
    sys.exit("the service did not become ready")


def main(port: str) -> None:
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), "u1")).save(file, "JPEG")
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        wait_until_ready(http)
        for expected in ("MISS", "HIT"):
            answer = http.post("/v1/decode", content=file.getvalue()).raise_for_status()
            print("x-cache:", answer.headers["x-cache"])
            assert answer.headers["x-cache"] == expected
            assert np.array_equal(np.load(io.BytesIO(answer.content)), Image.open(file))
        assets = re.findall(r'"(page/[\w.]+)"', http.get("/").raise_for_status().text)
        assert assets
        for asset in assets:
            http.get(asset).raise_for_status()
        print("page:", *assets)


if __name__ == "__main__":
    main(*sys.argv[1:])
