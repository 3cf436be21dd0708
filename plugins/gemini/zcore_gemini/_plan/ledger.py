"""The bytes that one rank holds and moves."""

from collections import Counter

from zcore_gemini._plan.job import Job

PLACED = ("weights", "gradients", "optimizer state")
IDLE = "idle buffers"


class Ledger:
    """Follows what each tier holds through a replayed step, and keeps its peak and its traffic."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._held: dict[str, Counter[str]] = {tier: Counter() for tier in job.capacities}
        self.peaks: dict[str, dict[str, int]] = {tier: {} for tier in job.capacities}
        """What each tier holds at its fullest."""
        self.working = 0
        """The most that the device has held besides what a placement put there."""
        self.moved: Counter[str] = Counter()
        """Between each tier and the one before it, both ways."""
        self.received = 0
        """From other ranks."""

    def add(self, tier: str, what: str, size: int) -> None:
        tier = self._job.tier(tier)
        held = self._held[tier]
        held[what] += size
        if size > 0:
            total = held.total()
            if total > sum(self.peaks[tier].values()):
                self.peaks[tier] = dict(+held)
            if tier == self._job.tier("device"):
                self.working = max(self.working, total - sum(held[part] for part in PLACED))

    def briefly(self, tier: str, what: str, size: int) -> None:
        self.add(tier, what, size)
        self.add(tier, what, -size)

    def set(self, tier: str, what: str, size: int) -> None:
        self.add(tier, what, size - self._held[self._job.tier(tier)][what])

    def apart(self, tier: str, other: str) -> bool:
        return self._job.tier(tier) != self._job.tier(other)

    def move(self, tier: str, other: str, size: int) -> None:
        tiers = list(self._held)
        near, far = sorted(tiers.index(self._job.tier(each)) for each in (tier, other))
        for crossed in tiers[near + 1 : far + 1]:
            self.moved[crossed] += size
