"""The manual's code blocks, run as they stand. Each program takes all that it can get of an 8 GiB card."""

import json
import socket
import time

import pytest

from support.manual.pages import blocks

FILL = "from rig import cuda\ncuda.start()\nprint(cuda.fill())\n"
SMALL = "import time\nfrom rig import cuda\ncuda.start()\ncuda.allocate(700)\ntime.sleep(0.5)\n"
APP = """
from rig import cuda
def app(environ, respond):
    cuda.start()
    respond("200 OK", [])
    return [b"%d" % cuda.fill()]
"""
TASKS = """
from celery import Celery
from rig import cuda
app = Celery("tasks", broker="filesystem://")
app.conf.broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "queue"}
@app.task
def fill():
    cuda.start()
    cuda.fill()
    open("filled", "w").close()
"""
# The two variables lead to the simulated card. The environment has neither gpu-share nor pip.
TOX = """
[testenv]
pass_env = SIMULATED_GPU, PYTHONPATH
list_dependencies_command = python --version
commands = python train.py
"""
NOTEBOOK = """
import sys
from jupyter_client.manager import run_kernel
with run_kernel(kernel_name="capped", startup_timeout=200) as client:
    assert client.execute_interactive(sys.argv[1], timeout=200)["content"]["status"] == "ok"
"""


def line_with(words, place):
    [line] = [line for block in blocks(place) for line in block.splitlines() if words in line]
    return line


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("words", "place", "cap"),
    [
        ("gpu-share run", "README.md#gpu-share", 4096),
        ("python train.py", "docs/caps.md#from-python", 2048),
        ("uv run", "docs/caps.md#tox-and-uv", 2048),
        ("-- tox", "docs/caps.md#tox-and-uv", 2048),
        ("gpu-share run", "docs/containers.md#slurm", 2048),
        ("gpu-share run", "docs/idle.md#idle-workers", 2048),
    ],
)
def test_one_line_caps_a_program(reader, words, place, cap):
    reader.write("train.py", FILL)
    reader.write("worker.py", FILL)
    reader.write("tox.ini", TOX)
    if "uv" in words:
        reader.write("pyproject.toml", '[project]\nname = "train"\nversion = "1"\n')
    reader.run(line_with(words, place), VIRTUALENV_NO_SEED=1, TOX_WORK_DIR=None, UV_OFFLINE=1)
    assert reader.was_held_to(cap)


def test_a_jupyter_kernel(reader):
    [kernel] = blocks("docs/caps.md#jupyter", "json")
    reader.write(".local/share/jupyter/kernels/capped/kernel.json", kernel)
    reader.gpu.python(NOTEBOOK, FILL, env=reader.variables)
    assert reader.was_held_to(2048)


def test_a_gunicorn_server_from_its_start_to_the_morning_after(reader):
    reader.write("app.py", APP)
    reader.write(".env", blocks("docs/server.md#install-and-start")[1])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        [line], number = blocks("docs/server.md#gunicorn"), listener.fileno()
        server = reader.start(line, [number], GUNICORN_CMD_ARGS=f"--bind fd://{number} --timeout 200")
        address = listener.getsockname()
    with socket.create_connection(address, timeout=200) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert connection.makefile("rb").read().startswith(b"HTTP/1.0 200")
    assert reader.was_held_to(3072)

    reader.run(line_with("--textfile", "docs/server.md#metrics"))
    assert 'label="web"' in (reader.folder / "gpu-share.prom").read_text()
    assert "REQUIRE_GPU=true" in reader.run(blocks("docs/server.md#systemd")[0] + "cat gpu-share.conf")
    [job] = json.loads(reader.run("gpu-share status --json"))["jobs"]
    assert "web" in reader.run(blocks("docs/server.md#while-it-runs")[0].replace("ID", job["id"]))
    server.wait(200)
    assert "gunicorn" in reader.run(*blocks("docs/server.md#the-morning-after"))


def test_a_celery_worker(reader):
    reader.write("tasks.py", TASKS)
    (reader.folder / "queue").mkdir()
    reader.run("python -c 'import tasks; tasks.fill.delay()'")
    worker = reader.start(*blocks("docs/server.md#celery"))
    wait_for((reader.folder / "filled").exists, worker)
    assert reader.was_held_to(3072)
    worker.terminate()
    assert worker.wait(200) == 0


def test_a_batch_and_its_resumption(reader):
    reader.write("segment.py", FILL)
    reader.write("train.py", FILL)
    reader.run(*blocks("docs/batch.md#run-a-batch"))
    reader.run(*blocks("docs/batch.md#stopping-and-resuming"))
    assert sorted(int(log.read_text().split()[-1]) for log in reader.folder.glob("*.logs/*.log")) == [
        (cap - 300) // 32 * 32 for cap in (2048, 2048, 3072)
    ]
    assert not list(reader.folder.glob("*.logs/*.previous"))


@pytest.mark.parametrize("section", ["let-the-history-choose", "profile-one-run"])
def test_a_cap_is_found_and_written(reader, section):
    reader.write("train.py", SMALL)
    reader.run(blocks(f"docs/profiling.md#{section}")[0])
    assert (reader.folder / ".env").read_text().startswith("GPU_SHARE_MEMORY_LIMIT__TRAIN")
    reader.write("train.py", FILL)
    assert 700 <= int(reader.run("gpu-share run -- python train.py")) < 4096


def test_one_env_file_gives_each_service_its_cap(reader):
    reader.write("compose.yaml", "services: {books: {image: ocr}, newspapers: {image: ocr}}")
    override = reader.run(blocks("docs/containers.md#compose")[0] + "cat compose.override.yaml")
    books, newspapers = override.split("newspapers:")
    assert ("2GiB" in books, "6GiB" in newspapers) == (True, True)


def test_the_example_tests_pass_under_their_command(reader):
    reader.write("test_pages.py", *blocks("docs/ci.md#tests-and-ci", "python"))
    assert "2 passed" in reader.run(*blocks("docs/ci.md#on-a-shared-runner"))
