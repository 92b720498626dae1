"""Copies beside the computing, under torch's stream sanitizer, and on a system that limits pinned memory."""

import null_jobs
import pytest

from support.marks import sampled
from support.ranks import RankFailure

OFFLOADED = {"generate": ["--offload", "--steps=2"], "train": ["offload=true", "steps=2"]}
# Enough for the few bytes that torch pins to read a number, and then for none or some of the weights.
_NONE, _SOME = 30e3 / 2**30, 120e3 / 2**30


@sampled("sd", "flux")
@pytest.mark.parametrize("verb", OFFLOADED)
def test_the_sanitizer_finds_no_race(verb, family, on_card):
    job = on_card("rtx3060", verb, family, *OFFLOADED[verb], work=null_jobs.sanitized)
    assert job.counts.pinned > 10_000


@pytest.mark.parametrize("verb", OFFLOADED)
def test_the_sanitizer_catches_a_removed_wait(verb, on_card):
    with pytest.raises(RankFailure, match="CUDASanitizerErrors"):
        on_card("rtx3060", verb, "flux", *OFFLOADED[verb], work=null_jobs.sanitized_without_waiting)


@pytest.mark.parametrize(("verb", "limit"), [("generate", _NONE), ("generate", _SOME), ("train", _NONE)])
def test_a_job_goes_on_where_pinning_is_refused(verb, limit, on_card):
    job = on_card("rtx3060", verb, "flux", *OFFLOADED[verb], work=null_jobs.sanitized, pin_gib=limit)
    assert job.counts.pins_refused > 0
    assert "refuses to pin more memory" in job.said
