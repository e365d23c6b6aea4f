"""`auto`: the rule, and the ways to ask for it."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_share import SettingsError, _settings
from gpu_share._history.learning import PARTIAL, REFUSED, WHOLE, NextJob, Run, learn
from gpu_share._history.queries import runs as stored_runs
from support.history.clerk import MIB, ran

PAGES = itertools.count()
NEEDS = st.lists(st.integers(300, 8000), min_size=1, max_size=60)


def runs(*needs, cap=8192):
    return [Run(need * MIB, cap * MIB) for need in needs]


def cap(history):
    return learn(history).size // MIB


@given(NEEDS)
def test_a_cap_covers_every_recent_input(needs):
    assert cap(runs(*needs)) > 1.05 * max(needs)


@given(NEEDS, st.integers(1, 9))
def test_a_few_small_inputs_lower_nothing(needs, count):
    before = runs(*needs, max(needs))
    assert cap(before + runs(*[max(needs) // 2] * count)) == cap(before)


@given(NEEDS, st.integers(1, 16))
def test_a_refusal_raises_the_cap_at_once_and_many_do_not_compound(needs, count):
    before = cap(runs(*needs))
    refusal = Run(300 * MIB, before * MIB, REFUSED)
    assert 1.5 * before <= cap(runs(*needs) + [refusal] * count) < 1.5 * before + 32


def test_a_cap_comes_down_slowly_to_near_the_need():
    caps = [cap(runs(*[1000] * count)) for count in (1, 2, 5, 20, 100)]
    assert caps == [3584, 2336, 1600, 1216, 1120]
    fading = [cap(runs(*[4000] * 50, *[1000] * count)) for count in (90, 120, 200, 250)]
    assert fading[0] > 4200 > fading[1] > 3000 > fading[2] > fading[3] > 1080


def test_the_rerun_of_a_refused_job_tells_what_it_really_needs():
    refused = [*runs(*[1000] * 30), Run(0, 1184 * MIB, REFUSED)]
    assert cap(refused + runs(400, 400, cap=1824)) == 1792
    assert cap(refused + runs(1250, cap=2400)) == 1472


def pages(*needs):
    """Runs of commands that each name another page."""
    return [Run(need * MIB, 8192 * MIB, digest=f"page {next(PAGES)}") for need in needs]


def refusals(digest, *caps):
    return [Run(cap * MIB, cap * MIB, REFUSED, digest) for cap in caps]


def figures(history, digest="new", room=8192, **more):
    """The request and the cap for the next job, in MiB."""
    learned = learn(history, NextJob(digest, room * MIB, **more))
    return learned.request // MIB, learned.size // MIB


def at_once(history, **more):
    """How many such jobs the card admits: their requests, and one burst."""
    request, size = figures(history, **more)
    return (8192 - (size - request)) // request


@given(NEEDS)
def test_a_request_is_within_the_cap_and_near_a_need_that_was_seen(needs):
    request, size = figures(pages(*needs))
    assert min(needs) < request <= min(size, 1.08 * max(needs) + 32)


SIZES = st.integers(0, 8192).map(lambda size: size * MIB)
ANY_RUN = st.builds(Run, SIZES, SIZES, st.sampled_from([WHOLE, PARTIAL, REFUSED]), st.text("abc", max_size=2))


@given(st.lists(ANY_RUN, max_size=40), st.builds(NextJob, st.text("abc", max_size=1), SIZES, st.booleans()))
def test_any_history_gives_nothing_or_a_request_within_a_cap(history, job):
    learned = learn(history, job)
    if learned is None:
        assert not any(run.ending == WHOLE and run.needed for run in history)
    else:
        assert 0 <= learned.request <= learned.size


def test_an_allocators_own_refusal_counts_against_the_last_program(tmp_path):
    users = {"binarize": [500 * MIB, 2048 * MIB, 0], "segment": [900 * MIB, 2048 * MIB, 0]}
    steps = {name.upper(): figures for name, figures in users.items()}
    ran(tmp_path / "h.db", "make", cap=2048, status=2, refusals=1, users=users, steps=steps)
    known = stored_runs(tmp_path / "h.db", users)
    assert [known[name].process[0].ending for name in users] == [PARTIAL, REFUSED]


def test_a_request_covers_the_usual_page_and_the_cap_the_largest():
    request, size = figures(pages(*[1000, 1100, 1200, 1150, 3000] * 8))
    assert (request, size > 3000 * 1.08) == (1248, True)


def test_after_one_run_the_margin_leaves_room_for_a_second_job():
    assert (figures(pages(2400)), at_once(pages(2400))) == ((2592, 5344), 2)


def test_the_margin_is_smaller_where_a_refused_job_is_run_again():
    assert figures(pages(2400), is_rerun_if_refused=True) == (2592, 3616)


def test_a_command_that_has_run_before_requests_what_it_needed():
    history = pages(3000, 3000, *[1000] * 9)
    assert figures(history, history[0].digest)[0] == 3264


def test_runs_that_crash_at_once_do_not_lower_the_request():
    crashes = [Run(300 * MIB, 8192 * MIB, PARTIAL, str(n)) for n in range(9)]
    assert figures(pages(1000) + crashes)[0] == 1088


@pytest.mark.parametrize("caps", [[1952], [1952, 3904, 7808, 8192], [8192]])
def test_a_page_that_fits_no_card_costs_the_others_one_place_for_a_while(caps):
    before = pages(*[1500] * 12)
    for count in range(200):
        after = pages(*[1500] * count)
        history = before + refusals("impossible", *caps) + after
        assert figures(history)[0] == figures(before)[0]
        assert at_once(history) >= at_once(before + after) - (count < 20)


def test_a_page_that_was_refused_gets_more_however_many_others_came_between():
    history = pages(*[1500] * 12) + refusals("large", 2048) + pages(*[1500] * 200)
    assert (figures(history)[1] < 2048, figures(history, "large")[1]) == (True, 3072)


def test_one_unusual_page_does_not_slow_the_others():
    ordinary, unusual = (
        pages(*[1500] * 30),
        [*refusals("map", 1792, 3584), Run(6000 * MIB, 7168 * MIB, digest="map")],
    )
    assert figures(ordinary + unusual) == figures(ordinary)
    assert learn(ordinary + unusual, NextJob("new", 8192 * MIB)).reason.endswith(
        "apart from 1 unusually large input"
    )


@pytest.mark.parametrize("job", [{"digest": "map"}, {"digest": ""}, {"room": 81920}])
def test_an_unusual_page_is_covered_for_itself_in_a_written_cap_and_where_that_is_cheap(job):
    assert figures([*pages(*[1500] * 30), Run(6000 * MIB, 0, digest="map")], **job)[1] > 6000 * 1.05


def test_large_pages_that_recur_are_covered_unless_a_refused_job_is_run_again():
    history = pages(6000, 6000, *[1500] * 60)
    assert figures(history)[1] > 6000 > 3000 > figures(history, is_rerun_if_refused=True)[1]


def test_the_cap_climbs_when_large_pages_keep_coming_among_ordinary_ones():
    history, failures = pages(*[1000] * 30), 0
    while (size := figures(history)[1]) < 4000:
        history += refusals(f"large {failures}", size) + pages(1000)
        failures += 1
        assert failures <= 6


def test_a_crash_alone_teaches_nothing():
    assert learn([Run(400 * MIB, 0, PARTIAL)]) is None
    assert cap([Run(5000 * MIB, 0, PARTIAL), *runs(1000)]) > 5000


@pytest.mark.parametrize(
    ("text", "spelled"), [("AUTO", "auto"), ("auto:6g", "auto:6GiB"), ("auto:50%", "auto:50%")]
)
def test_auto_is_passed_on_as_it_is_until_it_has_a_figure(text, spelled):
    settings = _settings.load(environ={"GPU_SHARE_JOB_LIMIT": text}, env_file="/dev/null")
    assert _settings.as_variables(settings) == {"GPU_SHARE_JOB_LIMIT": spelled}


@given(st.sampled_from(["auto:", "0=auto", "auto,1=", "automatic"]), st.text("aut:=,%0 ", max_size=4))
def test_what_only_looks_like_auto_is_refused(start, rest):
    with pytest.raises(SettingsError, match="write"):
        _settings.load(environ={"GPU_SHARE_MEMORY_LIMIT": start + rest}, env_file="/dev/null")


@pytest.mark.parametrize("status", [0, -15])
def test_a_server_that_outlives_its_refusals_gets_more(tmp_path, status):
    ran(tmp_path / "h.db", needed=600)
    ran(tmp_path / "h.db", needed=600, cap=2048, refusals=2, status=status)
    assert cap(stored_runs(tmp_path / "h.db", ["take"])["take"].job) == 3072
