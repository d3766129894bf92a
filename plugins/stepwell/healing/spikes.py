"""Telling a spike from noise, by how far the same loss has risen before."""

from __future__ import annotations

from dataclasses import dataclass

#: Fewer losses than this say nothing about the noise. Until a few times as many, the limit is wider.
_FEWEST = 5
_FEW = 20
#: A rise counts as noise only after up to this many losses, or a spike that builds up would excuse itself.
_DELAY = 10
#: For each of those delays, the noise is taken to shrink to this share. It halves in about 1,400 losses.
_FADING = 0.995
#: A smooth loss has no noise to go by, so these shares of its size and of its descent stand in for it.
_OF_SIZE = 0.05
_OF_DESCENT = 0.02
_AFTER_RESTART = 0.2


@dataclass
class LossHistory:
    """What is remembered of one loss. It goes by differences, so the loss may have any sign and unit."""

    count: int = 0
    last: float = 0.0
    #: A running mean, and the highest that it has been.
    level: float = 0.0
    peak: float = 0.0
    #: The largest rise so far, and the largest of those that don't count yet.
    noise: float = 0.0
    recent_noise: float = 0.0
    #: The last learning rate, and the highest.
    rate: float = 0.0
    highest_rate: float = 0.0

    def note_rate(self, rate: float) -> None:
        """A schedule that restarts may give back all of the descent."""
        if 2 * self.rate < rate <= self.highest_rate:
            self.noise = max(self.noise, _AFTER_RESTART * (self.peak - self.level))
        self.rate, self.highest_rate = rate, max(rate, self.highest_rate)

    def is_spike(self, loss: float, factor: float) -> bool:
        if self.count < _FEWEST:
            return False
        usual = max(self.noise, _OF_SIZE * abs(self.level), _OF_DESCENT * (self.peak - self.level))
        return loss - self.level > factor * (1 + (_FEW / self.count) ** 2) * usual > 0

    def add(self, loss: float) -> None:
        if not self.count:
            self.last = self.level = self.peak = loss
        self.recent_noise = max(self.recent_noise, loss - self.last, loss - self.level)
        self.count += 1
        if self.count < _FEW or not self.count % _DELAY or not self.noise:
            self.noise, self.recent_noise = max(_FADING * self.noise, self.recent_noise), 0.0
        self.last = loss
        self.level += 0.1 * (loss - self.level)
        self.peak = max(self.peak, self.level)
