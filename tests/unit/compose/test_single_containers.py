import csv
import shlex
import shutil
import subprocess
import sys

import pytest

from gpu_share import _devices, _settings
from gpu_share._compose import container
from gpu_share._compose.formats import render
from gpu_share._errors import SettingsError

GIVEN = {
    "GPU_SHARE_MEMORY_LIMIT": "0=2g,1=25%",
    "GPU_SHARE_HOST_MEMORY_LIMIT": "8g",
    "GPU_SHARE_HOST_MEMORY_LIMIT__OCR": "4g",
    "TOKEN": "hunter2",
}
VARIABLES = {"GPU_SHARE_MEMORY_LIMIT": "0=2GiB,1=25%", "GPU_SHARE_HOST_MEMORY_LIMIT": "4GiB"}
LEDGER = {"GPU_SHARE_STATE_DIR": "/var/lib/gpu-share"}


@pytest.fixture(autouse=True)
def _no_cards(monkeypatch):
    monkeypatch.setattr(_devices, "everything", list)


def rendered(format, **more):
    return render(_settings.load(program="ocr", environ=GIVEN | more, env_file="/dev/null"), format)


def values(flags, name):
    return [flag.removeprefix(f"{name}=") for flag in flags if flag.startswith(f"{name}=")]


def test_an_env_file_gives_the_same_settings_to_us_and_through_docker(tmp_path):
    text = rendered("env", GPU_SHARE_STATE_DIR="/srv/a b#c")
    (tmp_path / "env").write_text(text)
    verbatim = dict(line.split("=", 1) for line in text.splitlines())  # as docker --env-file reads it
    for again in (
        _settings.load(environ={}, env_file=tmp_path / "env"),
        _settings.load(environ=verbatim, env_file="/dev/null"),
    ):
        assert _settings.as_variables(again) == VARIABLES | {"GPU_SHARE_STATE_DIR": "/srv/a b#c"}


def test_docker_flags_need_no_quotes_and_say_what_the_override_says():
    flags = rendered("docker").split()
    assert flags == shlex.split(rendered("docker"))
    assert flags[:3] == ["--gpus=all", "--memory=4g", "--memory-swap=4g"]
    assert dict(pair.split("=", 1) for pair in values(flags, "--env")) == VARIABLES | LEDGER
    [mount] = values(flags, "--mount")
    assert mount.startswith("type=volume,source=gpu-share-ledger,target=/var/lib/gpu-share,")


def test_apptainer_flags_keep_a_comma_inside_its_value():
    flags = shlex.split(rendered("apptainer"))
    pairs = [pair for row in csv.reader(values(flags, "--env")) for pair in row]
    assert dict(pair.split("=", 1) for pair in pairs) == VARIABLES
    assert [flag for flag in flags if not flag.startswith("--env=")] == ["--nv"]


@pytest.mark.parametrize(("format", "flag"), [("docker", "--volume"), ("apptainer", "--bind")])
def test_a_ledger_folder_reaches_the_command_as_text(format, flag):
    folder = "/srv/it's $(echo x); *"
    script = f"printf '%s\\n' {rendered(format, GPU_SHARE_STATE_DIR=folder)}"
    flags = subprocess.run(
        [shutil.which("sh"), "-c", script], capture_output=True, text=True
    ).stdout.splitlines()
    assert values(flags, flag) == [f"{folder}:/var/lib/gpu-share"]
    assert "GPU_SHARE_STATE_DIR=/var/lib/gpu-share" in values(flags, "--env")


@pytest.mark.parametrize(
    ("format", "folder"), [("docker", "/a:b"), ("apptainer", "/a,b"), ("env", "/a\nB=c")]
)
def test_a_folder_that_the_format_cannot_carry_is_refused(format, folder):
    with pytest.raises(SettingsError, match="choose another folder"):
        rendered(format, GPU_SHARE_STATE_DIR=folder)


def test_a_machine_with_only_amd_cards_gets_amd_flags(monkeypatch):
    monkeypatch.setattr(_devices, "everything", lambda: [_devices.Card(_devices.AMD, "GPU-1", "MI210", None)])
    assert container.local_vendor() == _devices.AMD
    assert rendered("docker").startswith("--device=/dev/kfd --device=/dev/dri --memory=")
    assert rendered("apptainer").startswith("--rocm ")


def test_show_prints_the_flags_alone(tmp_path):
    command = [sys.executable, "-m", "gpu_share", "show", "--format", "env"]
    (tmp_path / ".env").write_text("GPU_SHARE_MEMORY_LIMIT=2g\nTOKEN=hunter2\n")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "GPU_SHARE_MEMORY_LIMIT=2GiB\n"


@pytest.mark.parametrize(("program", "warned"), [("ocr", False), ("orc", True)])
def test_a_container_without_a_cap_is_pointed_out(caplog, program, warned):
    render(_settings.load(program=program, environ={"GPU_SHARE_MEMORY_LIMIT__OCR": "2g"}), "docker")
    assert ("no GPU cap" in caplog.text) == warned


def labelled(text):
    flags = {"label": _settings.Given(text, "--label")}
    return _settings.load(flags=flags, environ=GIVEN, env_file="/dev/null")


@pytest.mark.parametrize("label", ["night #2", "#1", "'a'", "it's #1"])
def test_a_value_that_looks_quoted_or_commented_arrives_whole(label):
    variables = dict(
        pair.split("=", 1) for pair in values(shlex.split(render(labelled(label), "docker")), "--env")
    )
    assert _settings.load(environ=variables, env_file="/dev/null").label == label


@pytest.mark.parametrize(
    ("format", "label"), [("env", "it's"), ("apptainer", "$(id)"), ("systemd", "a' #\" #")]
)
def test_a_label_that_the_format_cannot_carry_is_refused(format, label):
    with pytest.raises(SettingsError, match=r"(?i)label"):
        render(labelled(label), format)


@pytest.mark.parametrize("format", ["systemd", "kubernetes"])
@pytest.mark.parametrize("folder", ["/a\nExecStart=/bin/sh", "/caf\udce9"])
def test_a_folder_that_is_no_line_of_text_reaches_no_unit_or_manifest(format, folder):
    settings = _settings.load(environ={"GPU_SHARE_STATE_DIR": folder}, env_file="/dev/null")
    with pytest.raises(SettingsError, match="choose another folder"):
        render(settings, format, "ocr")


@pytest.mark.parametrize("program", ["", "My_Server"])
def test_a_patch_needs_its_containers_name(program):
    with pytest.raises(SettingsError, match="give --program its name in the pod"):
        render(labelled("a"), "kubernetes", program)


@pytest.mark.parametrize(
    ("format", "history", "warned"),
    [
        ("docker", "/data/h.db", True),
        ("kubernetes", "/data/h.db", True),
        ("docker", "off", False),
        ("apptainer", "/data/h.db", False),
    ],
)
def test_a_history_that_needs_a_volume_is_pointed_out(caplog, format, history, warned):
    settings = _settings.load(environ=GIVEN | {"GPU_SHARE_HISTORY": history}, env_file="/dev/null")
    render(settings, format, "ocr")
    assert ("unless you mount a volume" in caplog.text) == warned
