import random

import pytest

from gpu_share._batch import joblist
from gpu_share._batch.scheduler import time_left
from gpu_share._errors import SettingsError

VALUES = {
    "job_limit": ["4GiB", "4 GiB", "25%", "auto"],
    "memory_request": ["1g", "512 MiB"],
    "priority": ["-5", "+3"],
    "label": ["gb", "ä#1"],
    "time_limit": ["90", "2h", "never"],
}


def parsed(line):
    (job,) = joblist.parse(line, "jobs")
    return job


def test_options_are_read_in_any_order_and_spelling():
    chance = random.Random(1)
    for _ in range(300):
        given = {
            field: chance.choice(VALUES[field]) for field in chance.sample(list(VALUES), chance.randint(1, 5))
        }
        forms = ("{} {}", "{}={}", "{}  '{}'", '{}="{}"')
        words = [chance.choice(forms).format(joblist.OPTIONS[field], text) for field, text in given.items()]
        job = parsed(" ".join([*words, chance.choice(["", "--"]), "ocr --label x"]))
        assert (job.memory, dict(job.options)) == (given.pop("job_limit", None), given)
        assert (job.command, job.key) == ("ocr --label x", parsed("ocr --label x").key)


def test_any_jumble_of_options_gives_a_job_or_a_settings_error():
    chance, jobs, faults = random.Random(2), 0, set()
    parts = [*joblist.OPTIONS.values(), " ", " ", " ", "=", "'", '"', "--", "5", "GiB", "ocr", "$x", "\t"]
    for _ in range(3000):
        try:
            job = parsed("--label " + "".join(chance.choices(parts, k=chance.randint(1, 8))))
        except SettingsError as error:
            faults.add(str(error)[:14])
        else:
            jobs += 1
            assert dict(job.options)["label"]
            assert not job.command.startswith("-")
    assert jobs
    assert faults == {"jobs, line 1: "}


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("--priority high ocr", "--priority 'high': write a whole number"),
        ("--time-limit 0 ocr", "--time-limit '0'"),
        ("--request auto ocr", "--request 'auto'"),
        ("--label $page ocr", "no shell reads this value"),
        ("--label --priority 3 ocr", "--label '--priority'"),
        ("--label a --label b ocr", "--label is given twice"),
        ("--label ocr", "no command follows"),
        ("--idle trim ocr", "only with these options: --memory, --request"),
    ],
)
def test_a_bad_option_is_refused(line, fault):
    with pytest.raises(SettingsError, match=fault):
        parsed(line)


@pytest.mark.parametrize(
    ("line", "uses_gpu"),
    [
        ("H= convert a b", False),
        ("H='' convert a b > log 2>&1", False),
        ("cd pages && env H=-1 convert a b", False),
        ("H= convert a b && H= zip c b", False),
        ("export H=; convert $(ls) b | tee log", False),
        ("convert H= b", True),
        ("H= convert a b && ocr b", True),
        ("ocr a; export H=; convert a b", True),
        ('H= convert "$(ocr a)" b', True),
        ("(export H=; convert a b); ocr b", True),
        ("export H=; convert a b; unset H; ocr b", True),
        ("export H= | ocr b", True),
        ("H=$H ocr", True),
    ],
)
def test_a_line_needs_no_gpu_only_if_none_of_its_programs_sees_one(line, uses_gpu):
    assert parsed(line.replace("H", "CUDA_VISIBLE_DEVICES")).uses_gpu == uses_gpu


@pytest.mark.parametrize(
    ("ages", "waiting", "width", "left"),
    [([0, 0], 8, 2, 50), ([0, 0], 8, 16, 50), ([4, 9], 0, 2, 6), ([10] * 4, 1, 4, 10), ([10] * 4, 6, 1, 60)],
)
def test_the_time_left_goes_by_how_many_jobs_really_run_at_once(ages, waiting, width, left):
    assert time_left(30, 3, ages, waiting, width) == left


def test_the_time_left_heeds_running_jobs_that_have_outlasted_those_that_ended():
    """Two jobs ended at once. The others take 5 s each, so 17 s are left."""
    assert 17 / 2 < time_left(0.4, 2, [3, 3], 6, 2) < 17 * 2
