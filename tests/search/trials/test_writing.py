"""Optuna's storage is written behind the search's back."""

import threading

import pytest

from dropout_decay.search.trials.storage import open_storage


def test_writes_keep_their_order_and_are_all_made_by_the_end(tmp_path):
    made = []
    with open_storage(tmp_path) as storage:
        for number in range(50):
            storage.write_soon(lambda number=number: made.append(number))
    assert made == list(range(50))


def test_a_write_that_fails_stops_the_job(tmp_path):
    with pytest.raises(ZeroDivisionError), open_storage(tmp_path) as storage:
        storage.write_soon(lambda: 1 / 0)


def test_a_write_that_hangs_neither_holds_up_nor_hides_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr("dropout_decay.search.trials.storage._SECONDS_TO_LEAVE", 0)
    with pytest.raises(KeyboardInterrupt), open_storage(tmp_path) as storage:
        storage.write_soon((answer := threading.Event()).wait)
        raise KeyboardInterrupt
    answer.set()
