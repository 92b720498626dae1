from contextlib import ExitStack

import pytest

from diffloom.planning.capacity import Capacity
from diffloom.serving.http.errors import ApiError
from diffloom.serving.queue.dispatch import Dispatcher
from diffloom.serving.queue.messages import AdapterFile, Cancel, Finished, ImageJob, ModelLoaded, MoveModel
from diffloom.serving.requests.uploads import PackedInputs
from diffloom.serving.settings import MAX_INPUT_PIXELS, ServerSettings
from diffloom.spec import Sampling


class Queue(ExitStack):
    def __init__(self, replicas=((0,),), models="a", budget=10, cpu_budget=0, **settings):
        """Each model takes 4 of the budget, of which 1 is for an image of the usual size."""
        super().__init__()
        self.sent, self.count = [], 0
        capacities = dict.fromkeys(models, Capacity(budget - 4, 0, 1 / 64**2, False, budget, 4))
        parts = ServerSettings(**settings), capacities, cpu_budget
        self.dispatcher = Dispatcher(replicas, lambda *order: self.sent.append(order), *parts)
        self.dispatcher.pool.finish_loading("a", has_failed=False)

    def add(self, steps=20, adapters="", max_batch=8, pixels=0, model="a", key="", side=64):
        files = tuple((AdapterFile(name, name, (0, 0)), 1.0) for name in adapters)
        job = ImageJob(
            number=self.count,
            model=model,
            key=key,
            prompt="",
            seed=0,
            sampling=Sampling(side, side, steps),
            inputs=PackedInputs(reference_pixels=pixels),
            adapters=files,
            max_batch=max_batch,
        )
        self.count += 1
        return self.enter_context(self.dispatcher.queued([job]))

    def finish(self, number):
        self.dispatcher.receive(Finished(number, None, {}, 1))

    def arrive(self, error=None):
        self.dispatcher.receive(ModelLoaded(self.dispatcher.pool.loading, error))

    def generate(self, model):
        self.add(model=model)
        if self.dispatcher.pool.loading:
            self.arrive()
        self.finish(self.count - 1)

    @property
    def moves(self):
        return [(order.model, order.place) for rank, order in self.sent if isinstance(order, MoveModel) and not rank]

    @property
    def started(self):
        return list(dict.fromkeys(order.number for _, order in self.sent if isinstance(order, ImageJob)))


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
        with pytest.raises(ApiError) as refusal:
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


def test_a_key_with_sixty_requests_keeps_no_other_waiting():
    with Queue(queue=52) as queue:
        for _ in range(60):
            queue.add(key="flood")
        with pytest.raises(ApiError):
            queue.add(key="flood")
        for _ in range(6):
            queue.add(key="other")
        assert queue.started == [*range(8), 61, 62, 63, 64]
        for number in range(5):
            queue.finish(number)
        assert queue.started[12:] == [8]


def test_the_least_recently_used_model_leaves_the_device_and_then_the_host():
    with Queue(models="abcde", cpu_budget=8) as queue:
        for model in "bacdeb":
            queue.generate(model)
        assert queue.moves == [
            *(("b", "device"), ("b", "host"), ("c", "device"), ("a", "host"), ("d", "device")),
            *(("b", "disk"), ("c", "host"), ("e", "device"), ("a", "disk"), ("d", "host"), ("b", "device")),
        ]


def test_a_model_is_never_taken_from_under_a_request_nor_kept_for_ever():
    with Queue(models="ab", budget=5) as queue:
        for model in "abab":
            queue.add(model=model)
        assert (queue.started, queue.moves) == ([0], [])
        queue.finish(0)
        assert queue.moves == [("a", "disk"), ("b", "device")]
        queue.arrive()
        assert queue.started == [0, 1, 3]
        queue.finish(1)
        assert len(queue.moves) == 2
        queue.finish(3)
        queue.arrive()
        assert queue.started == [0, 1, 3, 2]


def test_models_that_share_the_device_leave_room_for_a_large_image():
    with Queue(models="ab") as queue:
        queue.generate("b")
        queue.add()
        assert queue.sent[-1][1].max_batch == 3
        queue.add(side=128, max_batch=1)
        assert (queue.moves[1:], queue.started) == ([("b", "disk")], [0, 1, 2])


def test_a_model_that_fails_to_load_fails_only_its_own_requests():
    with Queue(models="ab", budget=5) as queue:
        failing, _ = queue.add(model="b"), queue.add()
        queue.arrive("it is damaged")
        assert failing.reports.get_nowait().status == 503
        queue.arrive()
        assert (queue.started, queue.dispatcher.pool.places) == ([1], {"a": "device", "b": "disk"})


def test_a_flood_for_one_model_holds_up_another_keys_model_for_one_image():
    with Queue(models="ab", budget=6) as queue:
        for _ in range(60):
            queue.add(key="flood")
        queue.add(key="other", model="b")
        for number in queue.started:
            queue.finish(number)
        assert queue.moves == [("a", "disk"), ("b", "device")]


def test_an_idle_model_leaves_if_it_shrinks_the_batches_of_a_backlog():
    with Queue(models="ab", budget=9) as queue:
        queue.generate("b")
        for _ in range(20):
            queue.add(max_batch=5)
        assert (queue.sent[-1][1], queue.sent[-2][1].max_batch) == (MoveModel("b", "disk"), 2)
        queue.finish(1)
        assert queue.sent[-1][1].max_batch == 5
