"""--write-env changes the recommended settings, and nothing else in the file."""

import codecs
import json
import resource
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_share import SettingsError, _settings
from gpu_share._settings.env_edit import edited

KEY = "GPU_SHARE_MEMORY_LIMIT__OCR"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", f"{KEY}=2GiB\n"),
        ("A=1", f"A=1\n{KEY}=2GiB\n"),
        ("# caf\xe9\r\nA=1\r\n", f"# caf\xe9\r\nA=1\r\n{KEY}=2GiB\r\n"),
        (f"export {KEY.lower()} = '9g'  # why\r\nB=2\r\n", f"export {KEY}=2GiB  # why\r\nB=2\r\n"),
        (f"{KEY}=1g\n\n{KEY}=\n{KEY}_2=1g\n", f"{KEY}=2GiB\n\n{KEY}=2GiB\n{KEY}_2=1g\n"),
        (f"# {KEY}=1g\nnot a setting\n", f"# {KEY}=1g\nnot a setting\n{KEY}=2GiB\n"),
    ],
)
@pytest.mark.parametrize(
    ("mark", "codec"),
    [
        (b"", "utf-8"),
        (b"", "latin-1"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_the_file_keeps_its_encoding_line_ends_and_comments(before, after, mark, codec):
    assert edited(mark + before.encode(codec), {KEY: "2GiB"}) == mark + after.encode(codec)


@pytest.mark.parametrize("data", ["A=1\n".encode("utf-16")[:-1], b"A=1\n" + "B=2\n".encode("utf-16-le")])
def test_a_file_whose_encoding_could_not_be_kept_is_refused(data):
    with pytest.raises(SettingsError, match="save it again as UTF-8"):
        edited(data, {KEY: "2GiB"})


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text("AB=#'\" \t\r\n\\$\xe9", max_size=30))
def test_other_text_is_kept_byte_for_byte(text):
    result = edited(text.encode(), {KEY: "2GiB"})
    assert result.startswith(text.encode())
    assert result.splitlines()[-1] == f"{KEY}=2GiB".encode()


def test_the_written_caps_are_what_each_program_then_gets(cli, sample, tmp_path):
    real = tmp_path / "real.env"
    real.write_text("GPU_SHARE_MEMORY_LIMIT=7GiB\nTOKEN=private\n")
    real.chmod(0o600)
    (tmp_path / "link.env").symlink_to(real)
    done = cli("--load", sample, "--write-env", "link.env", "--json")
    for program in json.loads(done.stdout)["programs"]:
        limit = _settings.load(program=program["name"], environ={}, env_file=real).memory_limit
        assert limit.amount(0, None).bytes == (program["recommended_cap_mib"] or 7168) << 20
    assert real.stat().st_mode & 0o777 == 0o600
    assert "private" not in done.output


def test_a_program_without_a_name_does_not_cap_all_others(cli, altered, tmp_path):
    nameless = altered(lambda data: [process.update(named=False) for process in data["processes"]])
    assert "without a name" in cli("--load", nameless, "--write-env", "caps.env").stdout
    assert not (tmp_path / "caps.env").exists()


def test_the_file_stays_the_same_file_and_what_is_replaced_or_outranked_is_said(
    cli, sample, tmp_path, monkeypatch
):
    (tmp_path / "caps.env").write_text("GPU_SHARE_MEMORY_LIMIT__SEGMENT=0=5GiB,1=3GiB\n")
    (tmp_path / "other.env").hardlink_to(tmp_path / "caps.env")
    monkeypatch.setenv("GPU_SHARE_MEMORY_LIMIT", "7GiB")
    said = cli("--load", sample, "--write-env", "caps.env").stdout
    assert (tmp_path / "other.env").read_text().startswith("GPU_SHARE_MEMORY_LIMIT__SEGMENT=3024MiB\n")
    assert "(it was 0=5GiB,1=3GiB)" in said
    assert "GPU_SHARE_MEMORY_LIMIT is set in the environment, which wins over caps.env" in said


def test_a_file_that_cannot_grow_is_left_as_it_was(sample, tmp_path):
    before = "GPU_SHARE_MEMORY_LIMIT__SEGMENT=9g\nTOKEN=private\n"
    (tmp_path / "caps.env").write_text(before)
    done = subprocess.run(
        [sys.executable, "-B", "-m", "gpu_share", "profile", "--load", sample, "--write-env", "caps.env"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 5,) * 2),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "cannot write caps.env" in done.stderr) == (1, True), done.stderr
    assert (tmp_path / "caps.env").read_text() == before


def test_a_program_named_by_mistake_is_not_edited(cli, sample, tmp_path):
    (tmp_path / "train.py").write_text("train()\n")
    assert cli("--load", sample, "--write-env", "train.py").exit_code == 2
    assert (tmp_path / "train.py").read_text() == "train()\n"


def test_the_largest_cap_can_be_kept_from_run_to_run_and_among_records(cli, sample, altered, tmp_path):
    def halve(data):
        for series in (series for process in data["processes"] for series in process["gpu"].values()):
            series["mib"] = [value // 2 for value in series["mib"]]

    def written(*arguments):
        assert cli(*arguments, "--write-env", "caps.env").exit_code == 0
        return _settings.load(program="recognise", environ={}, env_file=tmp_path / "caps.env").memory_limit

    small, large = altered(halve), written("--load", sample)
    assert written("--load", small, "--keep-largest") == large != written("--load", small)
    assert written("--load", sample, "--load", small) == written("--load", small, "--load", sample) == large


def figures(cli, tmp_path, program, *arguments):
    """The request and the cap that are written, in MiB."""
    assert cli(*arguments, "--write-env", "caps.env").exit_code == 0
    found = _settings.load(program=program, environ={}, env_file=tmp_path / "caps.env")
    return tuple(limit.amount(0, None).bytes >> 20 for limit in (found.memory_request, found.memory_limit))


def holding(altered, *steps):
    """A record of a C program that holds so many MiB, each for one second."""

    def change(data):
        process = next(each for each in data["processes"] if each["program"] == "recognise")
        data["processes"] = [process]
        series = {"ms": [1000 * at for at in range(len(steps))], "mib": list(steps)}
        process.update(gpu=dict.fromkeys(process["gpu"], series), allocators=[], python=False)
        process.update(start_ms=0, end_ms=1000 * len(steps))

    return altered(change)


@pytest.mark.parametrize(
    ("steps", "expected"), [((800, 800, 3000, 800), 848), ((0, 0, 0, 0, 800, 3000, 3000), 3152)]
)
def test_the_request_is_what_the_program_holds_for_most_of_its_time_on_the_card(
    cli, altered, tmp_path, steps, expected
):
    assert figures(cli, tmp_path, "recognise", "--load", holding(altered, *steps)) == (expected, 3152)


def test_a_program_that_takes_its_cap_at_the_start_requests_all_of_it(cli, altered, tmp_path):
    def use_jax(data):
        for allocator in (each for process in data["processes"] for each in process["allocators"]):
            allocator["framework"] = "jax"

    request, cap = figures(cli, tmp_path, "segment", "--load", altered(use_jax))
    assert request == cap


def test_a_cache_is_no_part_of_the_request(cli, altered, tmp_path):
    def cache(data):
        (process,) = (each for each in data["processes"] if each["program"] == "segment")
        process.update(gpu={uuid: {"ms": [0], "mib": [3000]} for uuid in process["gpu"]}, end_ms=10_000)
        live = {"ms": [0, 1000, 2000], "mib": [100, 2000, 100]}
        process["allocators"][0].update(framework="torch", live=live, reserved_mib=2400)

    assert figures(cli, tmp_path, "segment", "--load", altered(cache))[0] == 800
