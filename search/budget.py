"""How far a study has gone, kept in the ledger, so that a study can be rebuilt just as it grew."""

from dataclasses import asdict, dataclass, field

from dropout_decay.search.ledger import Ledger


@dataclass
class _Spent:
    seconds: float
    last_batch_seconds: float = 0.0
    trials: int = 0
    stops: list[int] = field(default_factory=list)
    """The trial counts at which a budget cut a batch short."""


class Budget:
    def __init__(self, ledger: Ledger, study_name: str, seconds_before: float = 0.0) -> None:
        self._ledger, self._name = ledger, study_name
        self._spent = _Spent(**ledger.fact("budget", study_name, default={"seconds": seconds_before}))

    def next_batch(self, done: int, batch: int, most_trials: float, seconds: float, *, is_begun: bool) -> int:
        """Its size, or 0. Batches end at fixed trial numbers, so a resumed study asks what an unbroken one would."""
        spent = self._spent
        has_time = is_begun or spent.seconds + spent.last_batch_seconds < seconds
        limit = max(spent.trials, most_trials if has_time else 0)
        end = int(min(done - done % batch + batch, limit, *(stop for stop in spent.stops if stop > done)))
        if end > done and end % batch and end not in spent.stops:
            spent.stops.append(end)
            self._save()
        return max(0, end - done)

    def charge(self, done: int, seconds: float) -> None:
        if done > (spent := self._spent).trials:  # else the batch was only replayed
            spent.seconds, spent.last_batch_seconds, spent.trials = spent.seconds + seconds, seconds, done
            self._save()

    def _save(self) -> None:
        self._ledger.revise("budget", self._name, asdict(self._spent))
