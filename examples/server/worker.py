"""An OCR worker that knows nothing of gpu-share: python worker.py PORT

POST an image to it, and it answers with the share of the page that is ink.
"""

import io
import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy
import torch
from PIL import Image

WINDOW = 31
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# It stands for a model: it stays on the card while the worker rests, and moves to host RAM when it is swapped.
WEIGHTS = torch.empty(100 << 20, dtype=torch.uint8, device=DEVICE)


def ink(image: Image.Image) -> float:
    grey = torch.from_numpy(numpy.array(image.convert("L"), dtype=numpy.float32)).to(DEVICE)[None]
    paper = torch.nn.functional.avg_pool2d(grey, WINDOW, 1, WINDOW // 2, count_include_pad=False)
    return int((grey < 0.85 * paper).sum()) / grey.numel()


class Pages(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            image = Image.open(io.BytesIO(self.rfile.read(int(self.headers["Content-Length"] or 0))))
            answer = json.dumps({"size": image.size, "ink": round(ink(image), 4)}).encode()
        except (OSError, ValueError):
            self.send_error(400, "Send an image")
        except (
            torch.cuda.OutOfMemoryError
        ):  # the page is too large for the cap, or RESERVE_TIMEOUT has passed
            self.send_error(503, "No GPU memory")
        else:
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(answer + b"\n")


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", int(sys.argv[1])), Pages) as server:
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        server.serve_forever()
