"""The real frameworks on simulated cards."""

import pytest

from pytest_plugin import suites
from pytest_plugin.inner import Project
from pytest_plugin.suites import FIGURES


def connected(suite, framework):
    return f"{suite}\n    from rig import wheels; wheels.connect({framework!r})\n"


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


def test_cupy_is_capped_test_by_test(simulate, tmp_path):
    project = Project(tmp_path, simulate(), test_it=connected(suites.CUPY, "cupy"))
    suites.check_cupy(project.run(*FIGURES))


def test_jax_needs_a_fresh_process_for_another_cap(simulate, tmp_path):
    project = Project(tmp_path, simulate(), test_it=connected(suites.JAX, "jax"))
    suites.check_jax(project.run(*FIGURES))


def test_a_leak_outside_any_framework_shows_once_it_passes_the_overhead(simulate, tmp_path):
    code = """
        def test_context(): cuda.start(); cuda.free(cuda.allocate(2000))
        def test_large(): cuda.allocate(2000)
        def test_after(): pass
    """
    Project(tmp_path, simulate(), test_it=code).run("--gpu-memory-leaks").assert_only(test_large="failed")


def test_the_example_passes_with_the_command_of_its_workflow(simulate, tmp_path):
    project, one_worker = Project(tmp_path, simulate(cards=[16384])), {"PYTEST_XDIST_AUTO_NUM_WORKERS": "1"}
    suites.run_the_example(project, env=one_worker, framework="torch").assert_passed(3)
