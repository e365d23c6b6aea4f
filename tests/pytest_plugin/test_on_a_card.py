"""The same on a real card. Needs 8 GiB free."""

import pytest

from pytest_plugin import suites
from pytest_plugin.inner import Project

pytestmark = pytest.mark.gpu


def test_pytorch_is_capped_test_by_test(tmp_path):
    suites.check_torch_caps(Project(tmp_path, None, test_it=suites.TORCH_CAPS).run("--require-gpu"))


def test_pytorch_leaks_and_peaks(tmp_path):
    project = Project(tmp_path, None, test_it=suites.TORCH_LEAKS)
    suites.check_torch_leaks(project.run("--require-gpu", "--gpu-memory-report", "--gpu-memory-leaks"))


def test_workers_and_an_isolated_test_stay_within_their_caps(tmp_path):
    code = """
        def test_share(gpu_memory):
            cuda.start()
            cuda.fill(2)
            assert 2950 * MIB < gpu_memory.peak <= gpu_memory.limit == 3072 * MIB

        @pytest.mark.gpu_memory("1500MiB", isolated=True)
        def test_isolated(gpu_memory):
            cuda.start()
            cuda.fill(2)
            assert 1400 * MIB < gpu_memory.peak <= 1500 * MIB
    """
    project = Project(tmp_path, None, test_it=code)
    project.run("--require-gpu", "--gpu-memory", "6GiB", "-n", "2").assert_passed(2)


def test_tensorflow_needs_a_fresh_process_for_another_cap(tmp_path):
    project = Project(tmp_path, None, test_it=suites.TENSORFLOW)
    suites.check_tensorflow(project.run("--require-gpu", "--gpu-memory-report", "--gpu-memory-leaks"))
