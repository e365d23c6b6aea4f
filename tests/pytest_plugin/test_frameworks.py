"""Real PyTorch and TensorFlow on simulated cards."""

import shutil
from pathlib import Path

import pytest
import yaml

from pytest_plugin import suites
from pytest_plugin.inner import Project

EXAMPLE = Path(__file__).parents[2] / "examples" / "ci"
FIGURES = ("--gpu-memory-report", "--gpu-memory-leaks")


@pytest.mark.parametrize("arguments", [[], ["--gpu-memory", "6GiB"]], ids=["adapter alone", "guarded"])
def test_pytorch_is_capped_test_by_test(simulate, tmp_path, arguments):
    project = Project(tmp_path, simulate(), test_it=suites.TORCH_CAPS)
    suites.check_torch_caps(project.run(*arguments, framework="torch"))


def test_pytorch_leaks_and_peaks(simulate, tmp_path):
    project = Project(tmp_path, simulate(), test_it=suites.TORCH_LEAKS)
    suites.check_torch_leaks(project.run(*FIGURES, framework="torch"))


def test_tensorflow_needs_a_fresh_process_for_another_cap(simulate, tmp_path):
    project = Project(tmp_path, simulate(), test_it=suites.TENSORFLOW)
    suites.check_tensorflow(project.run(*FIGURES, framework="tensorflow"))


def test_a_leak_outside_any_framework_shows_once_it_passes_the_overhead(simulate, tmp_path):
    code = """
        def test_context(): cuda.start(); cuda.free(cuda.allocate(2000))
        def test_large(): cuda.allocate(2000)
        def test_after(): pass
    """
    Project(tmp_path, simulate(), test_it=code).run("--gpu-memory-leaks").assert_only(test_large="failed")


def test_the_example_passes_with_the_command_of_its_workflow(simulate, tmp_path):
    steps = yaml.safe_load((EXAMPLE / "gpu-tests.yml").read_text())["jobs"]["test"]["steps"]
    (command,) = [step["run"].split() for step in steps if step.get("name") == "Test"]
    arguments = [word for word in command[1:] if not word.startswith("--junitxml")]
    project = Project(tmp_path, simulate(cards=[16384]))
    shutil.copy(EXAMPLE / "test_segmenter.py", tmp_path)
    result = project.run(*arguments, env={"PYTEST_XDIST_AUTO_NUM_WORKERS": "1"}, framework="torch")
    result.assert_passed(3)
