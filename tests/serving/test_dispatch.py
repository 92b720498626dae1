from contextlib import ExitStack

import pytest

from diffloom.families.base import Sampling
from diffloom.serving.dispatch import Dispatcher
from diffloom.serving.errors import RefusedError
from diffloom.serving.messages import AdapterFile, Cancel, Drawn, Job
from diffloom.serving.settings import MAX_INPUT_PIXELS, ServerSettings
from diffloom.serving.uploads import PackedInputs


class Queue(ExitStack):
    def __init__(self, replicas=((0,),), **settings):
        super().__init__()
        self.sent, self.count = [], 0
        self.dispatcher = Dispatcher(replicas, lambda *order: self.sent.append(order), ServerSettings(**settings))

    def add(self, steps=20, adapters="", max_batch=8, pixels=0):
        files = tuple((AdapterFile(name, name, (0, 0)), 1.0) for name in adapters)
        job = Job(
            self.count,
            "",
            0,
            Sampling(64, 64, steps),
            PackedInputs(reference_pixels=pixels),
            files,
            None,
            None,
            "plain",
            max_batch,
            0,
            False,
            False,
        )
        self.count += 1
        return self.enter_context(self.dispatcher.queued([job]))

    def finish(self, number):
        self.dispatcher.receive(Drawn(number, None, {}, 1))

    @property
    def started(self):
        return list(dict.fromkeys(order.number for _, order in self.sent if isinstance(order, Job)))


def test_a_short_job_passes_long_ones_and_the_rest_keep_their_order():
    with Queue(max_batch=1) as queue:
        for steps in (100, 100, 100, 4):
            queue.add(steps)
        assert queue.started == [0, 3]
        queue.finish(0)
        assert queue.started == [0, 3, 1]


def test_jobs_of_which_few_fit_in_memory_wait():
    with Queue() as queue:
        for _ in range(3):
            queue.add(max_batch=2)
        assert queue.started == [0, 1]


def test_a_full_queue_refuses_and_a_cancelled_job_makes_room():
    with Queue(max_batch=1, queue=1) as queue:
        first, _ = queue.add(), queue.add()
        with pytest.raises(RefusedError) as refusal:
            queue.add()
        assert (refusal.value.status, refusal.value.headers) == (429, {"Retry-After": "1"})
        queue.dispatcher.cancel(first)
        assert queue.sent[1] == (0, Cancel(0))
        queue.add()
        assert queue.started == [0, 1]


def test_a_job_that_waits_for_room_for_its_adapters_is_not_starved():
    with Queue(max_loras=2) as queue:
        for adapters in ("a", "b", "cd", "a", ""):
            queue.add(adapters=adapters)
        assert queue.started == [0, 1, 4]
        queue.finish(0)
        queue.finish(1)
        assert queue.started == [0, 1, 4, 2]


def test_all_ranks_of_the_least_busy_replica_get_a_job():
    with Queue([(0, 1), (2, 3)]) as queue:
        for steps in (100, 4, 4):
            queue.add(steps)
        assert [(rank, job.number) for rank, job in queue.sent] == [(0, 0), (1, 0), (2, 1), (3, 1), (2, 2), (3, 2)]


def test_large_references_are_drawn_in_turn_and_hold_up_no_other():
    with Queue() as queue:
        for pixels in (MAX_INPUT_PIXELS - 10, 20, 5, 0):
            queue.add(pixels=pixels)
        assert queue.started == [0, 3]
        queue.finish(0)
        assert queue.started == [0, 3, 1, 2]
