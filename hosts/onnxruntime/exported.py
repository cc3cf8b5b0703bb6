"""A session's nodes as an object file, which links into a library of custom operators for any ONNX Runtime."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from rnnl.engines.cpu.abi.images import changed, new
from rnnl.engines.memory.buffers import Array
from rnnl.hosts.objects.file import ObjectFile
from rnnl.hosts.objects.processors import targets_named
from rnnl.hosts.objects.variants import Edition, variants_of
from rnnl.hosts.onnxruntime import operator, records
from rnnl.hosts.onnxruntime.nodes import Problem, node_record, shared_record
from rnnl.hosts.onnxruntime.records import ExportedOperator, Node
from rnnl.hosts.records import Allocator


def object_of(
    domain: str, nodes: Sequence[tuple[Problem, Mapping[str, Array]]], targets: Iterable[str] | None, threads: int
) -> bytes:
    """Each node comes with its weights, and its key is its position. The work is divided for so many ``threads``."""
    triple, instruction_sets = targets_named(targets)
    file = ObjectFile(triple)
    function = functools.partial(file.native, "onnxruntime.compute")
    allocate, free, advise = map(file.of_libc, ("malloc", "free", "madvise"))
    shared = shared_record(len(nodes), new(Allocator, allocate=allocate, free=free, advise=advise), function)

    def payload(edition: Edition) -> list[Node]:
        made = []
        for number, ((problem, arrays), plan) in enumerate(zip(nodes, edition.plans)):
            weights = {name: edition.weights(array, plan, name) for name, array in arrays.items()}
            own = problem._replace(plan=plan, weights=weights)
            made.append(node_record(number, own, edition.kernels(plan.choices.isa), eager=True))
            made[-1].shared = shared
        return made

    messages = {
        "domain": domain,
        "key": operator.KEY,
        "too_old": f"rnnl's nodes need ONNX Runtime 1.{records.API_VERSION} or later",
        "no_processor": "this processor has none of the instruction sets for which rnnl's nodes were exported",
        "unknown_node": "this node is not one of those that were exported with this library",
    }
    registering = functools.partial(file.native, "onnxruntime.registering")
    table = operator.table_of(function, registering("create_kernel"))
    root = new(
        ExportedOperator,
        table=changed(table, destroy_kernel=registering("destroy_kernel")),
        variants=variants_of(file, instruction_sets, [problem.plan for problem, _ in nodes], threads, payload),
        shared=shared,
        node_count=len(nodes),
        **{name: f"{text}\0".encode() for name, text in messages.items()},
    )
    file.publish("RegisterCustomOps", "i64", ["i64"] * 2, registering("register"), file.records(root, is_written=True))
    return file.content()
