"""`gpu-share check` ends with what a bug report needs."""

import json
import platform
import sys
from importlib.metadata import version

CHECK = [sys.executable, "-m", "gpu_share", "check", "--memory", "1GiB", "--framework", "driver"]


def test_the_facts_follow_the_verdict_and_name_no_card_by_its_serial_number(simulate):
    gpu = simulate(driver="535")
    output = gpu.run(CHECK, env={"CUDA_MODULE_LOADING": "EAGER", "A_TOKEN": "secret"}).stdout
    verdict, facts = output.split("\nFor a bug report:\n")
    assert verdict.endswith("The cap holds.\n")
    for fact in (
        f"{version('gpu-share')} on CPython {platform.python_version()}",
        "driver    535.",
        "for CUDA 12.2",
        "without the checkpoint calls",
        "Simulated GPU, sm_80, 8,192 MiB",
        f"nvidia-ml-py {version('nvidia-ml-py')}",
        "GPU_SHARE_MEMORY_LIMIT=1GiB",
        "CUDA_MODULE_LOADING=EAGER",
    ):
        assert fact in facts
    assert "secret" not in facts
    assert gpu.uuid() not in facts


def test_the_facts_are_also_given_when_nothing_could_be_checked(simulate):
    done = simulate(nvml="missing").run([*CHECK, "--json"], check=False)
    facts = json.loads(done.stdout)["facts"]
    assert (done.returncode, facts["driver"], facts["cards"], facts["checkpoints"]) == (1, None, [], True)


def test_the_verdict_names_what_was_not_checked(simulate):
    gpu = simulate()
    (gpu.folder / "torch.py").write_text("raise ImportError('broken')")
    output = gpu.run([*CHECK, "--framework", "torch"]).stdout
    assert "The cap holds where it was checked. Not checked: torch.\n" in output
