"""Native code that picks a variant."""

import ctypes

from rnnl.engines.cpu.loops.intrinsics import call_c, record_at
from rnnl.engines.cpu.loops.lowering import native
from rnnl.hosts.objects.records import Fill, Question, Variant, Variants

_QUESTION_BYTES, _FILL_BYTES, _VARIANT_BYTES = ctypes.sizeof(Question), ctypes.sizeof(Fill), ctypes.sizeof(Variant)
_fill_at, _question_at, _variant_at = record_at(Fill), record_at(Question), record_at(Variant)


@native
def _all_hold(first: int, end: int) -> int:
    for address in range(first, end, _QUESTION_BYTES):
        question = _question_at(address)
        if call_c(question.ask, question.first, question.second) & question.mask != question.mask:
            return 0
    return 1


@native
def chosen(variants: Variants) -> int:
    """The best Variant that this processor runs, made ready; or 0.

    Another thread may be running on its tables, which are only written again as they are.
    """
    for address in range(variants.all.first, variants.all.end, _VARIANT_BYTES):
        variant = _variant_at(address)
        if _all_hold(variant.needs.first, variant.needs.end):
            foresees = _all_hold(variants.foresight.first, variants.foresight.end)
            for place in range(variant.fills.first, variant.fills.end, _FILL_BYTES):
                fill = _fill_at(place)
                call_c(fill.plain if foresees else fill.looking_ahead, fill.table)
            return address
    return 0
