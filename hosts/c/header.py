"""The header of an exported program. It serves C99 and C++."""

from __future__ import annotations

import re

from rnnl.hosts.c.programs import Program, Tensor
from rnnl.hosts.c.records import STATUSES

_TEMPLATE = """\
/* Made by rnnl. Link with the object file of the same name, which needs only libc.
 *
{summary}
 */
#ifndef RNNL_EXPORT_{name}_H
#define RNNL_EXPORT_{name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Each tensor is contiguous, with its last index running fastest. */
typedef struct {{
{fields}
    const int32_t *lengths; /* [batch], each from 0 to steps. {lengths} */
}} {name}_tensors;

enum {{
{statuses}
}};

/* The bytes of a context for up to so many steps and rows; 0 if either is negative or too large. */
size_t {name}_context_size(int64_t max_steps, int64_t max_batch);

/* Makes a context of your memory, at any alignment, and picks the best instruction set that this processor has.
 * A context serves one thread at a time, and must not be moved. It keeps no state, and has nothing to release. */
int {name}_init(void *context, size_t size, int64_t max_steps, int64_t max_batch);

/* Writes the outputs, and updates the states in place. It allocates nothing, and takes no lock.
 * After a bad argument, nothing has been written. */
int {name}_run(void *context, int64_t steps, int64_t batch, const {name}_tensors *tensors);

/* A status in words. 0 is success. */
const char *{name}_error(int status);

/* The name of a context's instruction set, or NULL if it is no context. */
const char *{name}_isa(const void *context);
{initial}
#ifdef __cplusplus
}}
#endif

#endif
"""


def header_of(name: str, program: Program) -> str:
    initial = [
        f"\n/* Where the model starts from, in place of zeros: {_dims(array.shape)}. A single row serves all. */\n"
        f"extern const float {name}_initial_{tensor}[{array.size}];\n"
        for tensor, array in program.initial.items()
    ]
    return _TEMPLATE.format(
        name=name,
        summary="\n".join(f" * {_harmless(line)}" for line in program.summary),
        fields="\n".join(map(_field, program.tensors)),
        lengths="This model needs them." if program.needs_lengths else "NULL gives every row all the steps.",
        statuses=",\n".join(f"    /* {text} */\n    {name}_{status}" for status, text in STATUSES.items()),
        initial="".join(initial),
    )


def _field(tensor: Tensor) -> str:
    remark = f", {_harmless(tensor.remark)}" if tensor.remark else ""
    return f"    {'' if tensor.is_written else 'const '}float *{tensor.name}; /* {_dims(tensor.shape)}{remark} */"


def _dims(shape: tuple[int | str, ...]) -> str:
    return "".join(f"[{dim}]" for dim in shape)


def _harmless(text: str) -> str:
    """Text that cannot end a comment or its line. It may have a user's names in it."""
    return re.sub(r"[^A-Za-z0-9 ,.:;=>()\[\]_'-]", "_", text)
