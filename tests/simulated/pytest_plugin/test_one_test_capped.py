"""The marker and the fixture, with a client that needs no framework."""

import pytest

from support.pytest_plugin.inner import SMALL_OVERHEAD, Project

MARKED = """
    @pytest.mark.gpu_memory("1GiB")
    def test_marked(): pass

    def test_with_fixture(gpu_memory): pass

    def test_plain(): pass
"""


def test_a_run_that_asks_for_nothing_loads_nothing(simulate, tmp_path):
    code = """
        def test_nothing(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("gpu_share")
            ours = {name for name in sys.modules if name.startswith(("gpu_share", "pydantic", "pynvml"))}
            plugin = {"gpu_share._pytest_plugin", "gpu_share._pytest_plugin.preview"}
            assert ours == {"gpu_share", "gpu_share._env", "gpu_share._process", *plugin}
            assert not [name for name in os.environ if "GPU_SHARE" in name]
    """
    gpu = simulate()
    project = Project(tmp_path, gpu, test_it=code)
    project.run("-W", "error", env={"GPU_SHARE_STATE_DIR": None}).assert_passed(1)
    assert gpu.events() == []


def test_a_cap_lasts_for_one_test_however_it_ends(simulate, tmp_path):
    code = """
        @pytest.fixture
        def room_in_setup():
            cuda.start()
            yield cuda.memory_info()[1]

        def assert_room(most):
            cuda.free(cuda.allocate(most - 300))
            with pytest.raises(cuda.OutOfMemoryError):
                cuda.allocate(most - 298)

        def test_before():
            cuda.start()
            assert_room(8192)

        @pytest.mark.gpu_memory("1GiB")
        def test_marked(gpu_memory, room_in_setup):
            assert gpu_memory.limit == 1024 * MIB and room_in_setup == 1024
            assert_room(1024)
            gpu_memory.cap("4GiB")
            assert_room(1024)

        @pytest.mark.gpu_memory(size="25%")
        def test_too_much():
            cuda.allocate(2048)

        def test_after_a_failure():
            assert_room(8192)

        def test_fixture(gpu_memory):
            assert gpu_memory.limit is None
            kept = cuda.allocate(3000)
            assert gpu_memory.peak == 3300 * MIB
            cuda.free(kept)
            gpu_memory.cap("1GiB")
            assert_room(1024)
            gpu_memory.cap(2048 * MIB)
            assert_room(2048)
            assert gpu_memory.peak == 3300 * MIB

        def test_fixture_too_late(gpu_memory):
            kept = cuda.allocate(3000)
            try:
                gpu_memory.cap("1GiB")
            finally:
                cuda.free(kept)

        @pytest.mark.gpu_memory("1GiB")
        def test_child_process():
            import subprocess
            code = "from rig import cuda; cuda.start(); print(cuda.fill(2))"
            assert subprocess.check_output([sys.executable, "-c", code]) == b"724\\n"

        @pytest.mark.gpu_memory("4GiB")
        class TestClass:
            def test_inherited(self):
                assert_room(4096)

            @pytest.mark.gpu_memory("2GiB")
            def test_closest(self):
                assert_room(2048)

        def test_after():
            assert_room(8192)
    """
    result = Project(tmp_path, simulate(), test_it=code).run("--strict-markers", "-W", "error")
    result.assert_only(test_too_much="failed", test_fixture_too_late="failed")
    assert len(result.cases) == 10
    assert "out of memory" in result.cases["test_too_much"].text
    assert "has held 3,300 MiB" in result.cases["test_fixture_too_late"].text


def test_a_marker_never_raises_the_operators_cap(simulate, tmp_path):
    code = """
        @pytest.mark.gpu_memory("1GiB")
        def test_lower(gpu_memory):
            assert gpu_memory.limit == 1024 * MIB

        @pytest.mark.parametrize(
            "isolated", [pytest.param(i, marks=pytest.mark.gpu_memory("4GiB", isolated=i)) for i in (True, False)]
        )
        def test_higher(gpu_memory, isolated):
            cuda.start()
            assert gpu_memory.limit == 2048 * MIB == (300 + cuda.fill(2)) * MIB
    """
    project = Project(tmp_path, simulate(), test_it=code)
    (tmp_path / ".env").write_text("GPU_SHARE_MEMORY_LIMIT=2GiB\n")
    project.run().assert_passed(3)


def test_a_cap_that_nothing_enforces_fails_with_the_advice_and_the_advice_works(simulate, tmp_path):
    code = """
        @pytest.mark.gpu_memory("1GiB")
        def test_starts():
            cuda.start()

        @pytest.mark.gpu_memory("1GiB")
        def test_started():
            open("called", "w").close()

        @pytest.mark.gpu_memory("1GiB", isolated=True)
        def test_isolated():
            cuda.start()
            assert cuda.fill(2) == 724
    """
    # A plugin that imports a framework, and so loads the driver, comes before ours can act.
    result = Project(tmp_path, simulate(), test_it=code, early="cuda.driver()").run("-p", "early")
    result.assert_only(test_starts="failed", test_started="failed")
    for name in ("test_starts", "test_started"):
        assert "is not enforced" in result.cases[name].text
        assert "isolated=True" in result.cases[name].text
    assert not (tmp_path / "called").exists()


def test_a_marker_that_cannot_work_fails_its_test_alone(simulate, tmp_path):
    faults = {
        '"2"': "write 2GiB",
        '"1,5G"': "write 1.5G",
        "512": "ambiguous",
        "": "cannot be read",
        '"1GiB", isolate=True': "isolate=True) cannot be read",
        '"1GiB", isolated="no"': "cannot be read",
        '"100MiB"': "The least that works is 352MiB",
        '"100MiB", isolated=True': "The least that works is 352MiB",
        '"16GiB"': "GPU_SHARE_UNIFIED_MEMORY",
    }
    code = "".join(
        f"@pytest.mark.gpu_memory({text})\ndef test_{n}(): pass\n" for n, text in enumerate(faults)
    )
    code += "def test_after(gpu_memory): assert gpu_memory.limit is None\n"
    result = Project(tmp_path, simulate(), test_it=code).run(env=SMALL_OVERHEAD)
    result.assert_only(**{f"test_{n}": "failed" for n in range(len(faults))})
    for number, cure in enumerate(faults.values()):
        assert cure in result.cases[f"test_{number}"].text


@pytest.mark.parametrize("arguments", [[], ["--gpu-memory", "1GiB", "--gpu-memory-report", "-n", "1"]])
def test_without_a_gpu_marked_tests_skip_with_the_reason(simulate, tmp_path, arguments):
    result = Project(tmp_path, simulate(), test_it=MARKED).run(*arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    result.assert_only(test_marked="skipped", test_with_fixture="skipped")
    assert result.status == 0
    assert "no GPU (hidden by CUDA_VISIBLE_DEVICES='')" in result.cases["test_marked"].text


@pytest.mark.parametrize(
    ("arguments", "env"),
    [(["--require-gpu"], {}), ([], {"GPU_SHARE_REQUIRE_GPU": "true"})],
    ids=["flag", "variable"],
)
def test_when_a_gpu_is_required_they_fail_instead(simulate, tmp_path, arguments, env):
    result = Project(tmp_path, simulate(), test_it=MARKED).run(
        *arguments, env={"CUDA_VISIBLE_DEVICES": "", **env}
    )
    result.assert_only(test_marked="failed", test_with_fixture="failed")
    assert "no GPU" in result.cases["test_marked"].text


def test_the_lack_of_a_gpu_is_told_before_a_wider_fixture_meets_it(simulate, tmp_path):
    code = """
        @pytest.fixture(scope="module")
        def model():
            cuda.start()

        def test_it(model, gpu_memory): pass
    """
    project, hidden = Project(tmp_path, simulate(), test_it=code), {"CUDA_VISIBLE_DEVICES": ""}
    project.run(env=hidden).assert_only(test_it="skipped")
    required = project.run("--require-gpu", env=hidden)
    assert required.status == 1
    assert "--require-gpu forbids skipping" in required.output


def test_xfail_does_not_hide_a_cap_that_cannot_hold(simulate, tmp_path):
    code = """
        pytestmark = pytest.mark.xfail(reason="known")

        @pytest.mark.gpu_memory("2 gigs")
        def test_marker(): pass

        def test_fixture(gpu_memory):
            gpu_memory.cap("2 gigs")

        @pytest.mark.gpu_memory("1GiB")
        def test_too_large():
            cuda.start()
            cuda.allocate(2000)
    """
    result = Project(tmp_path, simulate(), test_it=code).run()
    result.assert_only(test_marker="failed", test_fixture="failed", test_too_large="skipped")
    assert "2 failed, 1 xfailed" in result.output


def test_a_projects_own_gpu_memory_is_left_alone(simulate, tmp_path):
    code = """
        @pytest.mark.parametrize("gpu_memory", [8])
        def test_parameter(gpu_memory): pass

        class TestOwn:
            @pytest.fixture
            def gpu_memory(self): return 8
            def test_fixture(self, gpu_memory): pass

        def test_ours(gpu_memory): pass
    """
    result = Project(tmp_path, simulate(), test_it=code).run(env={"CUDA_VISIBLE_DEVICES": ""})
    result.assert_only(test_ours="skipped")
    assert len(result.cases) == 3


@pytest.mark.parametrize("isolated", [False, True])
def test_the_report_of_a_failure_names_the_marker_that_refused_it_memory(simulate, tmp_path, isolated):
    code = f"""
        @pytest.mark.gpu_memory("1GiB", isolated={isolated})
        def test_refused():
            cuda.start()
            cuda.allocate(1500)

        @pytest.mark.gpu_memory("2GiB")
        def test_wrong():
            assert False

        @pytest.mark.gpu_memory("4GiB")
        def test_refused_by_the_runs_cap():
            cuda.start()
            cuda.allocate(3500)
    """
    result = Project(tmp_path, simulate(), test_it=code).run("--gpu-memory", "3GiB")
    assert set(result.outcomes.values()) == {"failed"}
    assert result.output.count("refused this test memory") == 1
    assert "The cap of 1,024 MiB from @pytest.mark.gpu_memory('1GiB') refused this test" in result.output


def test_an_exception_that_cannot_be_printed_fails_only_its_own_test(simulate, tmp_path):
    code = """
        class Unprintable(Exception):
            def __str__(self): raise ValueError

        @pytest.mark.gpu_memory("1GiB")
        def test_raises(): raise Unprintable

        def test_after(): pass
    """
    result = Project(tmp_path, simulate(), test_it=code).run()
    assert result.outcomes == {"test_raises": "failed", "test_after": "passed"}
