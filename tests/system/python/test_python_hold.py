"""native.Hold, against a model of the storage of a newer PyTorch than Debian has."""

import pytest
from rdmakv._native import Hold


class Storage:
    def __init__(self, address, owns):
        self.address, self.owns = address, owns

    def data_ptr(self):
        return self.address

    def nbytes(self):
        return 64

    def _swap_data_ptr_(self, other):
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__


def hold(storage, after=lambda: None):
    return Hold(storage, Storage(storage.address, owns=False), after)


def test_the_memory_goes_back_when_the_last_call_has_ended():
    storage = Storage(4096, owns=True)
    for _ in range(2):
        first, second = hold(storage), hold(storage)
        del first
        assert not storage.owns
        del second
        assert storage.owns


def test_the_first_call_s_callback_runs_once_the_memory_is_back():
    storage, seen = Storage(4096, owns=True), []
    first, second = hold(storage, lambda: seen.append(storage.owns)), hold(storage)
    del first, second
    assert seen == [True]


def test_storage_that_has_moved_keeps_its_new_memory():
    storage = Storage(4096, owns=True)
    before = hold(storage)
    storage.address, storage.owns = 8192, True
    after = hold(storage)
    del before
    assert (storage.address, storage.owns) == (8192, False)
    assert hold(storage) is after
    del after
    assert (storage.address, storage.owns) == (8192, True)


def test_an_alias_of_other_memory_is_refused():
    storage = Storage(4096, owns=True)
    with pytest.raises(ValueError, match="moved"):
        Hold(storage, Storage(8192, owns=False), print)
    assert (storage.address, storage.owns) == (4096, True)
