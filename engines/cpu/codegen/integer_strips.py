"""The kernel that packs one strip of a plain s8 matrix, with its padding and the sums of its columns."""

from __future__ import annotations

from rnnl.engines.contract.strips import WIDTH, Weave
from rnnl.engines.cpu.abi.signatures import MoveCall
from rnnl.engines.cpu.codegen.emit import I8, I16, I32, I64, Function, Value, Variable, vector


def emit(weave: Weave) -> str:
    f, group = Function(MoveCall), weave.group
    (target, _, _), (source, by_row, by_column), rows, columns, _, _ = f.given
    words, line = vector({2: I16, 4: I32, 8: I64}[group], WIDTH), vector(I8, group * WIDTH)
    sums, done = Variable(f.constant(vector(I32, WIDTH), 0)), Variable(rows.like(0))
    padded = (rows + (weave.depth_multiple - 1)) & -weave.depth_multiple

    def count(k: Value) -> None:
        woven = (target + k * WIDTH).load(words)
        halves = [(woven >> shift).cast("trunc", I32) for shift in (0, 32)] if group > 4 else [woven.cast("sext", I32)]
        for row in range(group):
            sums.value += (halves[row // 4] << (24 - 8 * (row % 4))) >> 24
        done.value = k + group

    with f.when(columns.equals(WIDTH) & by_column.equals(1)), f.loop(0, rows & -group, group) as k:
        woven = f.constant(words, 0)
        for row in range(group):
            woven |= (source + (k + row) * by_row).load(vector(I8, WIDTH)).cast("zext", words.element) << 8 * row
        (target + k * WIDTH).store(woven)
        count(k)
    with f.when(columns.equals(WIDTH) & by_row.equals(1)), f.loop(done.value, rows & -group, group) as k:
        woven = f.constant(words, 0)
        for lane in range(WIDTH):
            woven = f.emit("insert_element", woven, (source + k + by_column * lane).load(words.element), I32(lane))
        (target + k * WIDTH).store(woven)
        count(k)
    with f.loop(done.value, padded, group) as k:
        (target + k * WIDTH).store(f.constant(line, 0))
        with f.loop(0, (rows - k).at_most(group)) as depth, f.loop(0, columns) as column:
            byte = (source + (k + depth) * by_row + column * by_column).load(I8)
            (target + k * WIDTH + column * group + depth).store(byte)
        count(k)
    (target + padded * WIDTH).store(sums.value)
    return f.source()
