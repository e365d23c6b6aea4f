import pytest

CAP = "GPU_SHARE_MEMORY_LIMIT=5GiB\n"


def on(*gpus):
    return f"{{gpus: [{{device_ids: {list(gpus)}}}]}}"


def test_caps_fit_to_the_byte(project):
    project.write(env=CAP)
    project.run("--card", "10GiB")
    message = project.refusal("--card", f"{(10 << 30) - 1}B", "-o", "out.yaml")
    assert "add up to 10,240 MiB" in message
    assert "layout 5,120 MiB; text-lines 5,120 MiB" in message
    assert "GPU_SHARE_RESERVE=true" in message
    assert "GPU_SHARE_UNIFIED_MEMORY=true" in message
    assert not (project.folder / "out.yaml").exists()


@pytest.mark.parametrize(
    ("env", "status"),
    [
        (CAP + "GPU_SHARE_RESERVE=true", 0),
        (CAP + "GPU_SHARE_RESERVE__LAYOUT=true", 2),
        ("GPU_SHARE_MEMORY_LIMIT=9GiB\nGPU_SHARE_RESERVE=true", 2),
        ("GPU_SHARE_MEMORY_LIMIT=9GiB\nGPU_SHARE_UNIFIED_MEMORY=true", 0),
        ("GPU_SHARE_MEMORY_LIMIT=50%", 0),
        ("GPU_SHARE_MEMORY_FRACTION=0.51", 2),
        ("GPU_SHARE_JOB_LIMIT=5GiB", 2),
        (CAP + "GPU_SHARE_MEMORY_FRACTION=0.5", 0),
        ("GPU_SHARE_MEMORY_LIMIT=2GiB,1=5GiB", 2),
        ("GPU_SHARE_MEMORY_LIMIT=2GiB,GPU-8f3a=5GiB", 2),
    ],
)
def test_two_services_on_an_8_gib_card(project, env, status):
    project.write(env=env)
    project.run("--card", "8GiB", status=status)


@pytest.mark.parametrize(
    ("services", "status"),
    [
        (f"a: {on('0')}, b: {on('1')}", 0),
        (f"a: {on('1')}, b: {on('0', '1')}", 2),
        (f"a: {on('1')}, b: {{}}", 2),
        (f"a: {on('1')}, b: {{gpus: [{{count: 1}}]}}", 0),
        (f"a: {on('0')}, b: {on('${SECOND}')}", 0),
        (f"a: {on('1')}, b: {on('${SECOND}')}", 2),
        (f"a: {on('0')}, b: {{runtime: nvidia, environment: [NVIDIA_VISIBLE_DEVICES=1]}}", 0),
        ("a: {devices: [nvidia.com/gpu=0]}, b: {devices: [{source: nvidia.com/gpu=1}]}", 0),
        (f"a: {{devices: [nvidia.com/gpu=1]}}, b: {on('1')}", 2),
        (f"a: {{devices: [nvidia.com/gpu=all]}}, b: {on('1')}", 2),
        ("a: {deploy: {replicas: 2}}", 2),
        ("a: {scale: '${WORKERS:-2}'}", 2),
        ("a: {scale: '${SECOND:-2}'}", 0),
        ("a: {deploy: {replicas: 0}}, b: {}", 0),
    ],
)
def test_replicas_and_the_services_own_gpus_are_counted(project, services, status):
    project.write(f"services: {{{services}}}", CAP + "SECOND=1")
    assert ("add up" in project.run("--card", "8GiB", status=status).stderr) == bool(status)


def test_a_container_numbers_its_gpus_from_zero(project):
    project.write(f"services: {{a: {on('3')}, b: {on('3')}}}", "GPU_SHARE_MEMORY_LIMIT=0=5GiB,3=1GiB")
    assert "on GPU 3 add up to 10,240 MiB" in project.refusal("--card", "8GiB")


def test_an_unknown_number_of_replicas_is_not_guessed(project):
    project.write("services: {a: {scale: '${UNSET_WORKERS}'}}", CAP)
    assert "'${UNSET_WORKERS}' replicas" in project.refusal("--card", "8GiB")


@pytest.mark.parametrize(
    ("own", "env", "status"),
    [
        ("environment: {GPU_SHARE_MEMORY_LIMIT: 5g}", "", 2),
        ("environment: [GPU_SHARE_MEMORY_LIMIT=5g]", "", 2),
        ("environment: ['GPU_SHARE_MEMORY_LIMIT=${BIG}']", "BIG=5g", 2),
        ("environment: ['GPU_SHARE_MEMORY_LIMIT=${BIG}']", "", 0),
        ("env_file: big.env", "", 2),
        ("env_file: [{path: absent.env, required: false}, {path: big.env}]", "", 2),
        ("env_file: [big.env], environment: [GPU_SHARE_MEMORY_LIMIT=1g]", "", 0),
        ("env_file: big.env", "GPU_SHARE_MEMORY_LIMIT=1g", 0),
        ("environment: [GPU_SHARE_RESERVE=true]", CAP, 0),
    ],
)
def test_a_services_own_settings_count_where_the_override_leaves_them(project, own, env, status):
    project.write(f"services: {{a: {{scale: 2, {own}}}}}", env)
    (project.folder / "big.env").write_text(f"TOKEN=hunter2\n{CAP}")
    assert ("add up" in project.run("--card", "8GiB", status=status).stderr) == bool(status)


def test_a_bad_setting_of_a_services_own_is_refused_with_its_place(project):
    project.write("services: {a: {environment: [GPU_SHARE_MEMORY_LIMT=2g]}}")
    message = project.refusal("--card", "8GiB")
    assert "`env_file` of a: GPU_SHARE_MEMORY_LIMT" in message
    assert "did you mean GPU_SHARE_MEMORY_LIMIT?" in message


@pytest.mark.parametrize(
    ("scale", "env", "status"),
    [
        ("${WORKERS-2}", "", 2),
        ("${WORKERS:-${SPARE:-2}}", "WORKERS=", 2),
        ("${WORKERS:-${SPARE:-2}}", "SPARE=1", 0),
        ("${BUSY:+1}1", "", 0),
        ("${BUSY:+1}1", "BUSY=yes", 2),
        ("$WORKERS", "WORKERS=${SPARE:-2}", 2),
    ],
)
def test_variables_in_the_compose_file_are_filled_in_as_in_the_env_file(project, scale, env, status):
    project.write(f"services: {{a: {{scale: '{scale}'}}}}", CAP + env)
    assert ("add up" in project.run("--card", "8GiB", status=status).stderr) == bool(status)


def test_a_variable_that_is_no_number_of_replicas_is_not_shown(project):
    project.write("services: {a: {scale: $TOKEN}}", CAP + "TOKEN=hunter2")
    assert "has '$TOKEN' replicas" in project.refusal("--card", "8GiB")
