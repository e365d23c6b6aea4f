"""Which files are read, and which of their services are taken."""

import pytest
import yaml

from gpu_share import _process

CAP = "GPU_SHARE_MEMORY_LIMIT=2GiB\n"
NAMES = ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"]


def caps(result):
    services = yaml.safe_load(result.stdout)["services"]
    return {name: each["environment"].get("GPU_SHARE_MEMORY_LIMIT") for name, each in services.items()}


@pytest.fixture
def below(project, monkeypatch):
    """The current folder, two below the project's."""
    folder = project.folder / "src/ocr"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(_process, "STARTING_FOLDER", str(folder))
    return folder


@pytest.mark.parametrize("first", range(3))
def test_of_several_usual_names_the_one_that_compose_takes_is_read(project, first):
    for name in NAMES[first:]:
        (project.folder / name).write_text(f"services: {{{name}: {{image: i}}}}")
    assert list(caps(project.run())) == project.compose("config", "--services").split()


def test_a_project_above_is_read_with_its_override_and_settings(project, below):
    project.write(env=CAP)
    (project.folder / "compose.override.yml").write_text("services: {extra: {image: i}}")
    assert caps(project.run()) == dict.fromkeys(project.compose("config", "--services").split(), "2GiB")


def test_an_override_written_below_the_project_is_refused(project, below):
    project.write(env=CAP)
    assert "Compose would not add it to" in project.refusal("-o", "compose.override.yaml")
    assert project.run("-o", "../../compose.override.yaml").stderr == ""


def test_the_current_folders_variables_outrank_the_projects_as_in_compose(project, below):
    project.write("services: {a: {image: i, scale: $A}, b: {image: i, scale: $B}}", CAP + "A=2\nB=2")
    (below / ".env").write_text("A=3")
    services = yaml.safe_load(project.compose("config"))["services"]
    assert (services["a"]["scale"], services["b"]["scale"]) == (3, 2)
    assert "a 3 x 2,048 MiB; b 2 x 2,048 MiB" in project.refusal("--card", "8GiB")


def test_settings_in_two_env_files_are_pointed_out(project, below):
    project.write("services: {a: {}}", CAP)
    (below / ".env").write_text("GPU_SHARE_MEMORY_LIMIT=1GiB")
    result = project.run()
    assert caps(result) == {"a": "1GiB"}
    assert f"those in {project.folder}/.env are left out" in result.stderr


def test_the_settings_beside_a_file_that_compose_file_names_are_read(project, below, monkeypatch):
    project.write(env="GPU_SHARE_MEMORY_LIMIT=1GiB")
    (below.parent / "ocr.yaml").write_text("services: {a: {}}")
    (below.parent / ".env").write_text(CAP)
    monkeypatch.setenv("COMPOSE_FILE", "../ocr.yaml")
    assert caps(project.run()) == {"a": "2GiB"}


@pytest.mark.parametrize(
    "mark",
    [
        "gpus: all",
        "runtime: nvidia",
        "devices: [nvidia.com/gpu=0]",
        "devices: ['/dev/kfd:/dev/kfd', /dev/dri]",
        "deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}",
    ],
)
def test_a_database_beside_marked_services_is_left_alone(project, mark):
    project.write(f"services: {{ocr: {{{mark}}}, child: {{extends: ocr}}, db: {{devices: [/dev/dri]}}}}", CAP)
    result = project.run()
    assert caps(result) == caps(project.run("--marked")) == {"ocr": "2GiB", "child": "2GiB"}
    assert "ask for no GPU, so they are left unchanged: db." in result.stderr


def test_a_service_that_is_named_is_taken_though_only_others_are_marked(project):
    project.write("services: {ocr: {gpus: all}, words: {}, db: {}}", CAP)
    result = project.run("ocr", "words")
    assert (list(caps(result)), result.stderr) == (["ocr", "words"], "")


@pytest.mark.parametrize(
    ("names", "words"), [([], "finds no service that asks"), (["layout"], "drop layout")]
)
def test_marked_is_refused_without_marks_or_with_names(project, names, words):
    project.write(env=CAP)
    assert words in project.refusal("--marked", *names)


def test_a_database_does_not_count_towards_the_card(project):
    project.write("services: {ocr: {image: i, gpus: all}, db: {image: i}}", env=CAP)
    assert list(caps(project.run("--card", "3GiB"))) == ["ocr"]
