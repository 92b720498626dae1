from collections import Counter

import pytest

from diffloom.data.dataset import Sample
from diffloom.data.files import File
from diffloom.training.config import read_settings
from diffloom.training.inputs.examples import Examples, micro_batches


def samples(prefix, count):
    shapes = [(600, 600), (900, 500), (500, 1000)]
    return [
        Sample(File(f"{prefix}{index}", ""), f"{prefix} {index}", shapes[index % 3], f"{prefix}{index}")
        for index in range(count)
    ]


def examples(count, priors=0, **settings):
    return Examples(
        samples("photo", count), samples("prior", priors), read_settings(None, {"resolution": 512} | settings), 64
    )


def test_each_epoch_uses_every_image_with_its_own_caption():
    order = examples(7, batch_size=2, data={"repeats": 3})
    for epoch in range(2):
        batches = [order.of_step(11 * epoch + step) for step in range(1, 12)]
        assert Counter(each.sample.name for batch in batches for each in batch) == {f"photo{i}": 3 for i in range(7)}
        assert all(each.caption.replace(" ", "") == each.sample.name for batch in batches for each in batch)
        assert all(sum(each.weight for each in batch) == 1 for batch in batches)
        assert sum(len({each.crop.size for each in batch}) > 1 for batch in batches) <= 1
    assert [order.of_step(step) for step in range(1, 12)] != batches


def test_every_draw_has_been_encoded_and_has_its_own_noise():
    order = examples(5, 3, batch_size=4, data={"flip": True, "crop": "random", "caption_dropout": 0.25})
    drawn = [each for step in range(1, 201) for each in order.of_step(step)]
    assert {(each.sample, each.crop) for each in drawn} == set(order.every_crop())
    assert {each.text for each in drawn} == set(order.every_text())
    assert len({each.seed for each in drawn}) == len(drawn)
    assert sum(not each.caption for each in drawn) / len(drawn) == pytest.approx(0.25, abs=0.05)


def test_prior_images_join_each_batch_with_their_weight():
    batch = examples(4, 3, batch_size=2, prior={"weight": 0.5}).of_step(1)
    assert [(each.sample.name[:5], each.weight) for each in batch] == [("photo", 0.5)] * 2 + [("prior", 0.25)] * 2


def test_held_out_images_are_never_trained_on():
    order = examples(6, validation={"count": 2})
    trained = {order.of_step(step)[0].sample for step in range(1, 20)}
    assert len(trained) == 4
    assert trained.isdisjoint(each.sample for each in order.for_validation())


@pytest.mark.parametrize(("ranks", "size"), [(1, 9), (2, 1), (3, 2), (8, 1)])
def test_ranks_make_equally_many_passes_over_the_whole_batch(ranks, size):
    batch = examples(5, batch_size=5).of_step(1)
    passes = [micro_batches(batch, size, rank, ranks) for rank in range(ranks)]
    assert len({len(own) for own in passes}) == 1
    assert Counter(each for own in passes for part in own for each in part if each.weight) == Counter(batch)
    assert all(len(part) <= size and len({each.crop.size for each in part}) == 1 for own in passes for part in own)
