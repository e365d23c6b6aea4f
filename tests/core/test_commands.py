import json
import sys

import pytest

from rig import Card

COMMAND = [sys.executable, "-m", "gpu_share"]
LIMIT = "GPU_SHARE_MEMORY_LIMIT"


def test_show_gives_each_value_its_source_and_no_other_key(simulate):
    gpu = simulate()
    (gpu.folder / ".env").write_text(f"TOKEN=hunter2\n{LIMIT}=25%\n{LIMIT}__KRAKEN=4g\n")
    shown = json.loads(gpu.run([*COMMAND, "show", "--json"], env={"GPU_SHARE_STRICT": "yes"}).stdout)
    assert shown["settings"][LIMIT] == {"value": "25%", "source": f"{gpu.folder}/.env, line 2"}
    assert shown["settings"]["GPU_SHARE_STRICT"] == {"value": "true", "source": "the environment"}
    assert shown["programs"]["KRAKEN"][LIMIT]["value"] == "4GiB"
    assert shown["gpus"][0]["cap"] == 2 << 30
    text = gpu.run([*COMMAND, "show", "--program", "kraken"]).stdout
    assert "cap 4,096 MiB" in text
    assert "hunter2" not in text
    assert f"{LIMIT}=25%" in gpu.run([*COMMAND, "show", "--format", "env"]).stdout


def test_a_settings_error_exits_with_2_and_no_traceback(simulate):
    done = simulate().run([*COMMAND, "show"], env={LIMIT: "1,5G"}, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert (
        done.stderr
        == f"gpu-share: {LIMIT}=1,5G (from the environment): the decimal sign is a point; write 1.5G\n"
    )


def check(gpu, *arguments, **options):
    done = gpu.run([*COMMAND, "check", "--json", *arguments], check=False, **options)
    return done.returncode, json.loads(done.stdout)["results"]


@pytest.mark.framework
def test_check_proves_the_cap_for_both_frameworks(simulate):
    gpu = simulate()
    status, results = check(
        gpu, "--memory", "2g", "--framework", "torch", "--framework", "tensorflow", framework="both"
    )
    assert status == 0
    assert [result["verdict"] for result in results] == ["held", "held"]
    assert max(result["shown"] for result in results) == gpu.peak() << 20


@pytest.mark.framework
def test_check_fails_when_the_card_shows_more_than_the_cap(simulate):
    variables = {LIMIT: "2g", "GPU_SHARE_GUARD": "off", "GPU_SHARE_OVERHEAD": "0"}
    status, [result] = check(simulate(), "--framework", "torch", env=variables, framework="torch")
    assert (status, result["verdict"], result["guard"]) == (1, "exceeded", False)
    assert result["shown"] == 2348 << 20


def test_check_fails_when_nothing_could_be_checked(simulate):
    driver = ["--framework", "driver", "--memory", "2g"]
    for gpu, variables, reason in [
        (simulate(), {"CUDA_VISIBLE_DEVICES": ""}, "no GPU"),
        (simulate(), {"GPU_SHARE_GUARD": "off"}, "without the guard"),
        (simulate(cards=[Card(8192, others=7000)]), {}, "the card was full"),
        (simulate(nvml="missing"), {}, "no figure"),
    ]:
        status, [result] = check(gpu, *driver, env=variables)
        assert (status, result["verdict"]) == (1, "not checked")
        assert reason in result["detail"]
    assert "no cap is set" in gpu.run([*COMMAND, "check"], check=False).stderr


@pytest.mark.framework
def test_check_fails_for_a_job_limit_without_the_guard(simulate):
    variables = {"GPU_SHARE_JOB_LIMIT": "2g", "GPU_SHARE_GUARD": "off"}
    status, [result] = check(simulate(), "--framework", "torch", env=variables, framework="torch")
    assert (status, result["verdict"]) == (1, "exceeded")
    assert "every process gets all of GPU_SHARE_JOB_LIMIT=2g" in result["detail"]
