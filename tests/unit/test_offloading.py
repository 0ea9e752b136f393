"""Which activations move, on a card that is only a count of bytes."""

import pytest

from paddle_memsafe.guards.offloading import Offloader
from paddle_memsafe.probes.readings import LimitKind, MemoryLimit
from paddle_memsafe.sizes import GIB, MIB
from paddle_memsafe.terms import DeviceKind
from tests.support.devices import FakeMemory


class Card:
    def __init__(self, size):
        self.size, self.storages, self.copies = size, [], []

    def allocated(self):
        return sum(storage.size for storage in self.storages if storage.is_on_card)

    reserved = allocated

    def limit(self):
        return MemoryLimit(self.size, self.unfragmented(), LimitKind.CARD)

    def unfragmented(self):
        return self.size - self.allocated()


class Storage:
    size, is_on_card, has_host_copy = MIB, True, False

    def __init__(self, card):
        self.card, self.key = card, len(card.storages)
        card.storages.append(self)
        assert card.allocated() <= card.size

    def move_out(self):
        self.is_on_card, self.has_host_copy = False, True
        self.card.copies.append(("out", self.key))

    def bring_back(self):
        self.is_on_card = True
        self.card.copies.append(("back", self.key))
        assert self.card.allocated() <= self.card.size


def forward(size, maps, fetches_ahead=False):
    card = Card(size * MIB)
    offloader = Offloader(card, FakeMemory(GIB, DeviceKind.CPU, LimitKind.RAM), fetches_ahead)
    for _ in range(maps):
        offloader.add(Storage(card))
    return card, offloader


@pytest.mark.parametrize(("fetches_ahead", "waits"), [(False, 12), (True, 0)])
def test_the_oldest_go_once_and_come_back_in_time(fetches_ahead, waits):
    card, offloader = forward(20, 30, fetches_ahead)
    waited = 0
    while card.storages:
        waited += not card.storages[-1].is_on_card
        offloader.need(card.storages[-1])
        card.storages.pop()
    assert card.copies == [*(("out", key) for key in range(12)), *(("back", key) for key in reversed(range(12)))]
    assert (waited, offloader.end_step().moved) == (waits, 12 * MIB)


def test_on_a_very_small_card_only_the_newest_stays():
    assert forward(3, 3)[0].copies == [("out", 0), ("out", 1)]


def test_a_step_that_fits_moves_nothing():
    assert forward(20, 18)[0].copies == []


def test_a_leaked_graph_stays_on_the_card():
    card, offloader = forward(20, 10)
    for _ in range(9):
        offloader.tick()
    for _ in range(10):
        offloader.add(Storage(card))
    assert card.copies == [("out", 10), ("out", 11)]
