"""Finds which of an epilogue's Python scalars can be run-time values.

A run-time scalar is a kernel parameter, so changing it compiles nothing. A scalar qualifies if it
reaches the Program unchanged. To test that, the script is lowered twice, with different *probe
values* in place of the scalars. Lowering turns a probe value that it recognizes into a parameter,
and any value computed from one into a constant. So the two Programs are equal only if every probe
value arrived intact.

A *slot* is an index into `Script.scalars`.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from epifuse.errors import StepError
from epifuse.lowering.steps import FLOAT, INTEGER, Script

Lower = Callable[[Script, dict[int, float]], Any]  # lowers with these probe values, by slot

# Probe values lie between 0 and 1, which is valid for every probability and slope, and rise with
# the slot. They are multiples of 2^-24, so they survive an operator that rounds its scalar to fp32.
_STEPS_IN_ONE = 2**24
_STARTS = (2_303_429, 8_925_247)
_GAP = 1_193
# In a failed group with at most this many slots, every slot gets a test of its own if need be.
_SMALL_GROUP = 8


def probe_values(slots: list[int], start: int = _STARTS[0]) -> dict[int, float]:
    """Return a distinct probe value for each of `slots`, from the set that begins at `start`.

    The spacing is uneven, so that no sum of probe values equals another probe value in both sets.
    """
    return {slot: (start + slot * _GAP + start * slot**2 % _GAP) / _STEPS_IN_ONE for slot in slots}


def run_time_slots(lower: Lower, script: Script) -> list[int]:
    """Return the slots of `script.scalars` that can be run-time values.

    Every test lowers the whole script, so the number of tests must not grow with the script's
    length. Scalars that are the same parameter of the same function nearly always behave alike.
    They are therefore tested as a group, and the groups that fail are found by bisection.
    """
    accepted: list[int] = []

    def accept(slots: list[int]) -> bool:
        if passes := _reach_the_program(lower, script, accepted + slots):
            accepted.extend(slots)
        return passes

    def search_groups(groups: list[list[int]]) -> None:
        if not groups or accept([slot for group in groups for slot in group]):
            return
        if len(groups) == 1:
            return search_failed_group(groups[0])
        search_groups(groups[: len(groups) // 2])
        search_groups(groups[len(groups) // 2 :])

    def search_failed_group(slots: list[int]) -> None:
        """Look for slots that pass, but give up on a large group if both its halves fail."""
        if len(slots) > 1:
            halves = slots[: len(slots) // 2], slots[len(slots) // 2 :]
            failed = [half for half in halves if not accept(half)]
            if len(failed) == 1 or len(slots) <= _SMALL_GROUP:
                for half in failed:
                    search_failed_group(half)

    groups: dict[Hashable, list[int]] = {}
    for slot, usage in enumerate(_usages(script)):
        groups.setdefault(usage, []).append(slot)
    search_groups(list(groups.values()))
    return sorted(accepted)


def _reach_the_program(lower: Lower, script: Script, slots: list[int]) -> bool:
    """Whether the scalars in `slots` all reach the Program unchanged."""
    try:
        first, second = (lower(script, probe_values(slots, start)) for start in _STARTS)
    except StepError:
        return False
    return bool(first == second)


def _usages(script: Script) -> Iterator[Hashable]:
    """Yield, for each scalar in slot order, its step's function, its parameter and its type."""
    for function, arguments, keywords in script.steps:
        for parameter, item in (*enumerate(arguments), *keywords):
            for mark in _scalar_marks(item):
                yield function, parameter, mark


def _scalar_marks(item: Any) -> Iterator[object]:
    """Yield the FLOAT and INTEGER marks in an encoded argument, in order."""
    if item is FLOAT or item is INTEGER:
        yield item
    elif type(item) is tuple and item[0] in (tuple, list, slice):
        for inner in item[1]:
            yield from _scalar_marks(inner)
