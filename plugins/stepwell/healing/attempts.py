"""What to try next against a fault. It only decides, and touches no run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stepwell.healing.watch import GRADIENT, SPIKE, Fault, Place

#: The stages, in their order. `WIDEN` begins with the culprit alone, and `AHEAD` skips those that follow it.
REPEAT, WIDEN, AHEAD, ACCEPT, FAIL = "repeat", "widen", "ahead", "accept", "fail"


@dataclass
class Attempts:
    """One incident, from its first fault until the run has got past it."""

    #: The culprit, and then the faults that were met while healing it.
    faults: list[Fault]
    incident: dict[str, Any]
    stage: str = REPEAT
    #: What the present attempt leaves out. An attempt that doesn't help gives its batches back.
    skipped: list[Place] = field(default_factory=list)
    #: The batches before the culprit that may be skipped, each with its step, and how many steps of them are.
    earlier: list[tuple[Place, int]] = field(default_factory=list)
    width: int = 0
    #: Whether the present attempt has got past the batches of all the faults.
    passed: bool = False

    @property
    def culprit(self) -> Fault:
        return self.faults[0]

    def owns(self, fault: Fault) -> bool:
        """Skipping puts off a jump that is tied to a step, which then comes at a later batch."""
        return not self.passed or fault.step == self.culprit.step

    def note_clean(self, place: Place, step: int) -> bool:
        """Whether this batch, which had no fault, ends the incident."""
        self.passed = place >= max(each.place for each in self.faults)
        return self.passed and (self.culprit.symptom != SPIKE or step >= self.culprit.step)

    def note_fault(self, fault: Fault, trained: list[tuple[Place, int]], reach: int, in_a_row: int) -> None:
        """Moves on to the next attempt. `trained` lists the batches that the run can still go back over."""
        self.passed = False
        known = next((each for each in self.faults if each.place == fault.place), None)
        if known is None:  # Nothing is skipped for a fault that has come only once.
            if self.stage == REPEAT and fault.symptom >= GRADIENT:
                self.faults[0] = fault  # A closer look has found where it began.
            else:
                self.faults.append(fault)
            return
        known.recurred = True
        if self.stage == REPEAT:
            self.faults.sort(key=lambda each: each is not known)
            self.earlier = [(place, step) for place, step in trained if place < known.place]
            self.earlier = [each for each in self.earlier if each[1] >= known.step - reach]
            self.stage, self.skipped = WIDEN, [known.place]
        elif self.stage == WIDEN:
            self._widen()
        elif self.stage == AHEAD and len(self.skipped) < in_a_row:
            self.skipped = [*self.skipped, known.place]
        elif self.stage == AHEAD and all(each.symptom == SPIKE for each in self.faults if each.recurred):
            self.stage, self.skipped, self.faults = ACCEPT, [], self.faults[:1]
        else:
            self.stage, self.skipped = FAIL, []

    def _widen(self) -> None:
        culprit, before = self.culprit, len(self.skipped)
        if before > len(self.earlier):
            self.stage, self.skipped = AHEAD, [culprit.place]
            return
        while len(self.skipped) == before:
            self.width = 2 * self.width or 1
            self.skipped = [
                *(place for place, step in self.earlier if step >= culprit.step - self.width),
                culprit.place,
            ]

    def outcome(self, fault: Fault) -> tuple[str, str] | None:
        """The action and its sentence. `None` for a fault that was only an effect of the culprit."""
        if fault is not self.culprit and (fault.recurred or fault.place in self.skipped):
            own = self.stage == AHEAD and fault.place in self.skipped
            return ("skipped", "It came again, so the batch is skipped.") if own else None
        if self.stage == FAIL:
            return "failed", "Nothing more is tried."
        if self.stage == ACCEPT:
            return "accepted", "Skipping batches didn't help, so this is taken as its new level, and none is skipped."
        if fault.place not in self.skipped:
            return "repeated", "It didn't come again, so no batch is skipped. If that happens often, test the hardware."
        more = f", with the {len(self.skipped) - 1} before it" if self.stage == WIDEN and self.width else ""
        return "skipped", f"It came again, so the batch is skipped{more}."
