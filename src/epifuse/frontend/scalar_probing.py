"""Which of an epilogue's Python numbers can be run-time values.

A number can if it reaches the Program unchanged. To find out, the script is lowered with two sets
of probe values in place of the numbers, and the Programs are compared.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from epifuse.errors import StepError
from epifuse.lowering.steps import FLOAT, INTEGER, Script

Lower = Callable[[Script, dict[int, float]], Any]  # takes the probe value of each slot

# Probe values lie between 0 and 1, which every probability and slope accepts, and rise with the
# slot. They are multiples of 2^-24, so they survive an operator that rounds its number to fp32.
_STEPS_IN_ONE = 2**24
_STARTS = (2_303_429, 8_925_247)
_GAP = 1_193
# A group of at most this many slots is searched to the end.
_SMALL_GROUP = 8


def probe_values(slots: list[int], start: int = _STARTS[0]) -> dict[int, float]:
    """The spacing is uneven, so that no sum of some values equals another value in both sets."""
    return {slot: (start + slot * _GAP + start * slot**2 % _GAP) / _STEPS_IN_ONE for slot in slots}


def run_time_slots(lower: Lower, script: Script) -> list[int]:
    """The slots of `script.numbers` that can be run-time values.

    Every test lowers the whole script, so the number of tests must not grow with its length.
    Numbers that play the same part in the same function nearly always behave alike, and are
    tested as a group.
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
        """Look for exceptions, unless both halves of a large group fail alike."""
        if len(slots) > 1:
            halves = slots[: len(slots) // 2], slots[len(slots) // 2 :]
            failed = [half for half in halves if not accept(half)]
            if len(failed) == 1 or len(slots) <= _SMALL_GROUP:
                for half in failed:
                    search_failed_group(half)

    groups: dict[Hashable, list[int]] = {}
    for slot, part in enumerate(_parts_played(script)):
        groups.setdefault(part, []).append(slot)
    search_groups(list(groups.values()))
    return sorted(accepted)


def _reach_the_program(lower: Lower, script: Script, slots: list[int]) -> bool:
    try:
        first, second = (lower(script, probe_values(slots, start)) for start in _STARTS)
    except StepError:
        return False
    return bool(first == second)


def _parts_played(script: Script) -> Iterator[Hashable]:
    """For each number in turn, its step's function, its parameter there, and its type."""
    for function, arguments, keywords in script.steps:
        for parameter, item in (*enumerate(arguments), *keywords):
            for mark in _number_marks(item):
                yield function, parameter, mark


def _number_marks(item: Any) -> Iterator[object]:
    if item is FLOAT or item is INTEGER:
        yield item
    elif type(item) is tuple and item[0] in (tuple, list, slice):
        for inner in item[1]:
            yield from _number_marks(inner)
