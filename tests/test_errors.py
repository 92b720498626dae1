import pickle

from diffloom.errors import InputError, Message, as_flag, describe


def test_each_front_end_spells_the_fields():
    error = InputError.about("$batch_size is {value:,}; lower it, or raise $count", value=2000)
    assert error.field == "batch_size"
    assert str(error) == "`batch_size` is 2,000; lower it, or raise `count`"
    assert describe(error, as_flag) == "--batch-size is 2,000; lower it, or raise --count"


def test_users_text_stays_text():
    error = InputError.about("the prompt {text!r} needs $image", text="$mask {0} `seed` --steps")
    assert describe(error, as_flag) == "the prompt '$mask {0} `seed` --steps' needs --image"
    assert describe(InputError("$mask {x}"), as_flag) == "$mask {x}"
    assert InputError("$mask").field is None


def test_fields_survive_nesting_and_other_processes():
    remedies = Message.join(" or ", [Message("$offload"), "a smaller model"])
    inner = InputError.about("it does not fit; try {remedies}", remedies=remedies)
    outer = pickle.loads(pickle.dumps(InputError.about("row 3: {error}", error=inner)))
    assert describe(outer, as_flag) == "row 3: it does not fit; try --offload or a smaller model"


def test_an_errors_repr_shows_its_text():
    assert repr(InputError.about("lower $steps")) == "InputError('lower `steps`')"
