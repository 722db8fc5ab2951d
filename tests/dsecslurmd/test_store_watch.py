import time

from dsec.dsecslurmd.store_watch import StoreWatch
from dsec.errors import Unavailable


class Switched:
    is_away = False

    def require_mark(self):
        if self.is_away:
            raise Unavailable("the store is away")


async def test_an_outage_counts_for_what_began_before_its_end_even_once_it_is_over():
    store = Switched()
    watch, before = StoreWatch(store), time.monotonic()
    assert not await watch.was_away_since(before)
    store.is_away = True
    assert await watch.was_away_since(before)
    store.is_away = False
    assert await watch.was_away_since(before)
    assert watch.outage == ""
    assert not await watch.was_away_since(time.monotonic())
