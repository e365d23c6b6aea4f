"""The database, its format, and the command that reads it."""

import contextlib
import json
import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from gpu_share import _history
from gpu_share._cli import main
from gpu_share._history import HistoryError, JobRecord, queries, record, spool, store, tidying
from gpu_share._history.queries import Selection
from support.history.clerk import MIB, ran
from support.manual.pages import ROOT, command_lines
from support.paths import TESTS

SAMPLES = TESTS / "samples/history"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPU_SHARE_HISTORY", str(tmp_path / "h.db"))
    return tmp_path / "h.db"


def history(*arguments):
    return CliRunner().invoke(main, ["history", *arguments])


def listed(*arguments, key="program"):
    return [job[key] for job in json.loads(history("--json", *arguments).output)["jobs"]]


def schema(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return sorted(
            "".join(row.split()) for (row,) in database.execute("SELECT sql FROM sqlite_master") if row
        )


def restore(path, number):
    """Make the kept samples of a format the history: its database, and a record that waits."""
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript((SAMPLES / f"format-{number}.sql").read_text())
    spool.folder_of(path).mkdir()
    shutil.copy(SAMPLES / f"format-{number}.json", spool.folder_of(path))


def needs(path, program):
    return [run.needed // MIB for run in queries.runs(path, [program])[program].job]


@pytest.mark.parametrize("number", range(1, store.VERSION + 1))
def test_the_kept_samples_of_each_format_open_whole(path, tmp_path, number):
    restore(path, number)
    assert listed(key="outcome") == ["refused", "succeeded"]
    assert listed(key="needed") == [1500 * MIB, 2500 * MIB]
    assert _history.counters(path) == [("night", "GPU-1", 2, 2, 3, 0)]
    assert queries.outcomes(path) == {("night", "refused"): 1, ("night", "succeeded"): 1}
    assert (needs(path, "segment"), needs(path, "step")) == ([1500, 2500], [900])
    ran(tmp_path / "new.db")
    store.tidy(tmp_path / "new.db")
    assert schema(tmp_path / "new.db") == schema(path)


def test_the_newest_sample_record_is_what_is_written():
    sample = (SAMPLES / f"format-{record.VERSION}.json").read_bytes()
    assert record.encode(record.decode(sample)) == sample


def test_a_history_of_format_1_that_cannot_be_written_is_read_and_left_as_it_is(path, monkeypatch):
    restore(path, 1)
    before, connect = path.read_bytes(), sqlite3.connect

    def read_only(name, **options):
        return connect(f"file:{name}?mode=ro" if name == path else name, uri=True, **options)

    monkeypatch.setattr(sqlite3, "connect", read_only)
    assert needs(path, "segment") == [1500]
    assert (path.read_bytes(), len(spool.waiting(path))) == (before, 1)


def test_forgetting_a_job_drops_what_was_learned_from_it(path):
    for needed in (1000, 7000, 1100):
        ran(path, needed=needed, steps={"STEP": [needed * MIB, 0, 0]})
    assert history("--forget", "--id", listed(key="id")[1]).output == "Forgot 1 job.\n"
    assert listed(key="needed") == [1000 * MIB, 1100 * MIB]
    assert needs(path, "take") == needs(path, "step") == [1000, 1100]


def test_a_job_from_format_1_is_forgotten_with_its_run(path):
    restore(path, 1)
    history("--forget", "--outcome", "refused")
    assert needs(path, "segment") == [2500]


def test_forgetting_a_program_drops_its_runs_as_a_step_of_other_jobs(path):
    ran(path, "ocr")
    ran(path, "workflow", steps={"OCR": [900 * MIB, 0, 0]})
    assert "1 job, and what was learned from 1 run" in history("--forget", "--program", "ocr").output
    assert (listed(), needs(path, "ocr"), needs(path, "workflow")) == (["workflow"], [], [1000])


def test_forgetting_by_time_spares_the_newer_runs(path):
    ran(path, needed=7000, started=time.time() - 7200)
    ran(path, needed=1000, started=time.time() - 60)
    history("--forget", "--until", "1h")
    assert needs(path, "take") == [1000]


def test_forgetting_everything_spares_running_jobs_and_the_counters(path):
    ran(path, "old", refusals=2, cards=["GPU-1"])
    with contextlib.closing(spool.begin(path, JobRecord("0", "server", 1))):
        history("--forget", "--until", "0s")
        assert (listed(), needs(path, "old")) == (["server"], [])
    assert _history.counters(path) == [("old", "GPU-1", 2, 0, 0, 0)]


@pytest.mark.parametrize("more", [[], ["--program", "take", "-n", "1"], ["--program", "take", "--summary"]])
def test_forget_drops_nothing_unless_it_is_clear_which_jobs_are_meant(path, more):
    ran(path)
    assert (history("--forget", *more).exit_code, listed()) == (2, ["take"])


def test_filters_narrow_the_list_and_the_sums(path):
    now = time.time()
    ran(path, "old", started=now - 3 * 86400)
    ran(path, "kraken", 900, started=now - 7200, label="night")
    ran(path, "kraken", 1100, started=now - 60, status=1, refusals=2)
    ran(path, "it's", started=now - 30, status=3)
    assert listed() == ["old", "kraken", "kraken", "it's"]
    assert listed("-n", "2") == listed("--since", "1h") == listed("--outcome", "failed") == ["kraken", "it's"]
    assert listed("--until", time.strftime("%Y-%m-%d", time.localtime(now - 86400))) == ["old"]
    assert listed("--program", "/opt/bin/kraken", "--outcome", "succeeded") == listed("--label", "night")
    assert listed("--program", "it's") == ["it's"]
    (summed,) = json.loads(history("--summary", "--json", "--program", "kraken").output)["programs"]
    assert (summed["jobs"], summed["needed"], summed["refusals"]) == (2, 1100 * MIB, 2)
    assert summed["outcomes"] == {"succeeded": 1, "refused": 1}
    assert summed["auto_source"] == "raised since a cap of 8,192 MiB refused it"
    assert "1 succeeded, 1 refused" in history("--summary").output
    assert "failed (3)" in history().output


def test_a_job_stopped_for_passing_its_cap_is_listed_as_a_failure_with_its_reason(path):
    ran(path, status=1, verdict="stopped", reason="it held 8,176 MiB")
    _, row, note = history("--outcome", "failed").output.splitlines()
    assert "stopped (1)" in row
    assert note == "    it held 8,176 MiB"


def test_the_manuals_morning_query_finds_every_job_that_did_not_succeed(path):
    for outcome in _history.OUTCOMES:
        ran(path, verdict=outcome, started=time.time())
    morning = next(line for line in command_lines(ROOT / "docs/server.md") if line[0] == "history")
    assert set(listed(*morning[1:], key="outcome")) == set(_history.OUTCOMES) - {"succeeded"}


def test_unsuccessful_is_refused_beside_an_outcome(path):
    done = history("--unsuccessful", "--outcome", "lost")
    assert (done.exit_code, "give one of them" in done.output) == (2, True)


def test_an_empty_history_says_so_and_makes_no_file(path):
    assert "No job is recorded" in history().output
    assert os.listdir() == []


@pytest.mark.parametrize("text", ["yesterday", "2026-13-01", "-5m", ""])
def test_a_time_that_is_none_is_refused_with_the_cure(path, text):
    done = history("--since", text)
    assert (done.exit_code, "such as 12h" in done.output) == (2, True)


def test_learned_caps_are_written_beside_the_files_other_lines(path):
    Path(".env").write_text("# mine\nGPU_SHARE_MEMORY_LIMIT__OCRD_SEGMENT=auto\nOTHER=1\n")
    for _ in range(25):
        ran(path, "ocrd-segment", 1000)
    ran(path, "python")
    assert history("--write-env", ".env").exit_code == 0
    assert Path(".env").read_text() == (
        "# mine\nGPU_SHARE_MEMORY_LIMIT__OCRD_SEGMENT=1184MiB\nOTHER=1\n"
        "GPU_SHARE_MEMORY_REQUEST__OCRD_SEGMENT=1088MiB\n"
    )


def test_counters_count_a_running_job_once_and_outlast_pruning(path, monkeypatch):
    monkeypatch.setattr(store, "MOST_RECORDS", 3)
    server = spool.begin(path, JobRecord("0", "server", 1, cards=["GPU-1"], refusals=1))
    assert _history.counters(path) == [("server", "GPU-1", 1, 0, 0, 0)]
    for _ in range(8):
        ran(path, wakes=2, queued=0.5)
    server.note(refusals=4)
    assert listed() == ["server", "take", "take", "take"]
    server.note(ended=2, status=0)
    server.close()
    assert _history.counters(path) == [("server", "GPU-1", 4, 0, 0, 0), ("take", "", 0, 8, 16, 0)]


def test_the_file_stays_within_its_size(path, monkeypatch):
    monkeypatch.setattr(store, "LARGEST", 96 << 10)
    monkeypatch.setattr(store, "_PRUNED_AT_ONCE", 10)
    for _ in range(8):
        for _ in range(40):
            ran(path, command="x" * 500, needed=0)
        store.tidy(path)
    assert path.stat().st_size < 160 << 10
    assert 20 < len(listed("-n", "0")) < 160


def test_a_record_that_is_met_twice_counts_once(path):
    ran(path, refusals=1)
    (name,) = spool.waiting(path)
    kept = Path(name).read_bytes()
    store.tidy(path)
    Path(name).write_bytes(kept)
    assert [each.refusals for each in _history.counters(path)] == [1]
    assert len(queries.runs(path, ["take"])["take"].job) == 1


def test_jobs_move_the_spool_in_by_themselves(path, monkeypatch):
    monkeypatch.setattr(tidying, "AT_END", 1)
    tidying.end(spool.begin(path, JobRecord("10", "take", 1)), status=0)
    assert (spool.waiting(path), path.exists()) == ([], True)


def test_a_damaged_file_is_left_alone_and_its_spool_stays_bounded(path, monkeypatch):
    path.write_bytes(b"my thesis" * 999)
    monkeypatch.setattr(spool, "MOST_WAITING", 2)
    for _ in range(4):
        ran(path)
    store.tidy(path)
    done = history()
    assert (done.exit_code, "move it away" in done.output) == (1, True)
    assert path.read_bytes() == b"my thesis" * 999
    path.unlink()
    assert len(listed()) == 2


@pytest.mark.parametrize(
    ("change", "fault"),
    [("user_version = 3", "has format 3.*upgrade"), ("application_id = 7", "another program's")],
)
def test_a_later_or_foreign_database_is_refused(path, change, fault):
    ran(path)
    store.tidy(path)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA {change}")
    with pytest.raises(HistoryError, match=fault):
        queries.jobs(path, Selection(), None)


def test_a_damaged_cell_is_named_as_damage(path):
    ran(path)
    store.tidy(path)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE jobs SET escapes = '['")
    done = history()
    assert (done.exit_code, "move it away" in done.output) == (1, True)


def test_no_records_pile_up_beside_what_can_never_be_a_history(path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="write off"):
        ran(path)
    assert not spool.folder_of(path).exists()


def test_one_long_row_does_not_lengthen_the_others(path):
    ran(path, "short")
    ran(path, "long", reason="why " * 50 + "not")
    assert [len(line) > 200 for line in history().output.splitlines()] == [False, False, False, True]


def test_a_damaged_record_costs_only_itself(path):
    ran(path, "first")
    ran(path, "wrong", waited="long")
    ran(path, "wrong", cards=7, steps=[1])
    ran(path, "wrong", needed=1 << 70)
    torn = spool.folder_of(path) / "torn.json"
    torn.write_text('{"version":1,"id"')
    os.utime(torn, (0, 0))
    assert listed() == ["first"]
    assert not spool.waiting(path)


@given(
    st.binary(max_size=40) | st.recursive(st.integers() | st.text(), st.lists).map(json.dumps).map(str.encode)
)
def test_any_other_text_is_no_record(data):
    with pytest.raises(ValueError):  # noqa: PT011
        record.decode(data)


@given(st.text(st.characters(), max_size=600) | st.just("\udcff"))
def test_any_name_can_be_stored(text):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        assert database.execute("SELECT ?", [record.storable(text)]).fetchone() == (record.storable(text),)


def test_a_column_that_is_empty_for_every_job_is_left_out(path):
    ran(path)
    assert "Parked" not in history().output
    ran(path, parked=3)
    assert "Parked" in history().output
