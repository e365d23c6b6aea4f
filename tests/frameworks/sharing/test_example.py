"""The example server, with the real PyTorch. Simulated kernels compute nothing, so the ink is not checked."""

import io
import json
import os
import sys
import urllib.request
from pathlib import Path

from support.paths import ROOT
from support.sharing.floor import SOON

SERVE = ROOT / "examples/server/serve.sh"


def test_two_workers_take_turns_in_the_room_of_one_and_a_context(floor):
    from PIL import Image

    site, page = floor([8192]), io.BytesIO()
    Image.new("L", (1200, 900)).save(page, "PNG")
    variables = SOON | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    server = site.start("--memory", "2400MiB", "--", "sh", SERVE, "0", "0", env=variables, framework="torch")
    addresses = [server.stdout.readline().strip() for _ in range(2)]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    for address in addresses * 2:
        with direct.open(address, page.getvalue(), timeout=60) as answer:
            assert json.load(answer)["size"] == [1200, 900]
        assert [job["activity"] for job in site.status()["jobs"]].count("swapped") == 1

    assert site.gpu.peak() <= 2400
    server.terminate()
    server.wait(60)
    site.reaches()
