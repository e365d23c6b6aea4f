"""The guide's server and batch, run as they stand with the real PyTorch."""

from support.ledger.site import eventually
from support.manual.pages import blocks

WORKS = """
import os, torch
pixels = torch.empty(1000, device="cuda")
open(__file__ + ".started", "w").close()
while not os.path.exists("morning"):
    pixels.add_(1)
    torch.cuda.synchronize()
"""


def test_a_batch_is_held_back_while_the_server_works(reader):
    reader.variables["LD_PRELOAD"] = reader.gpu.env("torch")["LD_PRELOAD"]
    reader.write("serve.py", WORKS)
    reader.write("night.txt", "python serve.py")
    serve, batch = blocks("docs/throughput.md#keep-a-server-fast-beside-a-batch")
    jobs = [reader.start(serve)]
    eventually((reader.folder / "serve.py.started").exists, 120)
    jobs.append(reader.start(batch))
    eventually(lambda: "(held back 0:" in reader.run("gpu-share status"), 120)
    reader.write("morning", "")
    assert [job.wait(120) for job in jobs] == [0, 0]
