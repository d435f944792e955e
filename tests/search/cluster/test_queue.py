import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dropout_decay import InputError, Schedule
from dropout_decay.model.run import Losses, Run
from dropout_decay.search.cluster.queue import MOST_RETRIES, Queue
from dropout_decay.search.database import Database

RUNS = {f"key{seed}": Run(Schedule("any", (0.1, 0.2)), seed) for seed in range(120)}


def losses(value):
    return Losses((value, value), (value, value), value, ())


@pytest.fixture(params=["sqlite", "postgres"])
def queue(request, tmp_path):
    is_file = request.param == "sqlite"
    database = (
        Database.of_file(tmp_path / "q.db") if is_file else Database.of_server(request.getfixturevalue("postgres").url)
    )
    with closing(Queue(database, f"it's a job; {uuid.uuid4()}")) as queue:
        queue.open({}, None)
        yield queue
        queue.finish()


def test_racing_workers_take_each_run_exactly_once(queue):
    queue.add("cell", 2, RUNS)
    queue.add("cell", 2, RUNS)

    def drain(name):
        taken, rng = [], random.Random(name)
        with closing(Queue(queue.database, queue.job)) as own:
            own.beat(name, "cpu", 0)
            while own.next_request():
                if keys := list(own.take(name, "cell", 2, most := rng.randint(1, 5)).runs):
                    assert len(keys) <= most
                    own.deliver(dict.fromkeys(keys, losses(1.0)), dict.fromkeys(keys, 2))
                    taken += keys
        return taken

    with ThreadPoolExecutor(8) as pool:
        assert sorted(key for taken in pool.map(drain, "abcdefgh") for key in taken) == sorted(RUNS)
    assert sum(ending.stages_trained for ending in queue.endings()) == 2 * len(RUNS)


def test_the_first_result_stands_and_only_deaths_count_towards_the_limit(queue):
    queue.add("cell", 2, dict(list(RUNS.items())[:2]))
    assert not queue.take("unlisted", "cell", 2, 9).runs
    for _ in range(MOST_RETRIES + 1):
        queue.beat("a", "cpu", 0)
        assert len(queue.take("a", "cell", 2, 9).runs) == 2
        queue.hand_back("a")
        assert queue.take("a", "cell", 2, 9) == queue.take("a", "cell", 2, 9)
        assert not queue.endings()
        queue.dismiss(["a"])
    assert queue.next_request() is None
    for value in (1.0, 2.0):
        queue.deliver({"key0": losses(value)}, {"key0": 2})
    assert {ending.key: ending.losses for ending in queue.endings()} == {"key0": losses(1.0), "key1": None}
    queue.open({}, None)
    assert [ending.key for ending in queue.endings()] == ["key0"]


def test_a_job_of_a_later_format_is_refused(queue, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("dropout_decay.search.cluster.queue.FORMAT_VERSION", 2)
        (later := Queue(queue.database, queue.job + " later")).open({}, None)
    with closing(later), pytest.raises(InputError, match=r"later in .* has format version 2"):
        later.finish()
        later.spec()


def test_a_resumed_job_offers_only_what_it_asks_for_again_and_forgives_its_own_deaths(queue):
    queue.add("cell", 2, RUNS)
    for _ in range(2 * MOST_RETRIES):
        queue.beat("a", "cpu", 0)
        assert "key0" in queue.take("a", "cell", 2, 9).runs
        queue.open({}, None)
        queue.dismiss(["a"])
        assert queue.next_request() is None
        queue.add("cell", 2, {"key0": RUNS["key0"]})
