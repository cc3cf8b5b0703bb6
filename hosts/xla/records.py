"""XLA's foreign function interface, and the records that the handler reads."""

from rnnl.engines.cpu.abi.fields import AddressWord, Record, Records, record
from rnnl.hosts.records import Allocator, EmbeddedCall

METADATA = 1  # the type of the extension by which XLA asks a handler for its version
VERSION = 3 << 32  # 0.3, as two halves
INVALID_ARGUMENT, RESOURCE_EXHAUSTED = 3, 8


@record
class Values(Record):
    """XLA_FFI_Args and XLA_FFI_Rets."""

    struct_size: int
    extension: int
    count: int
    kinds: int
    buffers: int


@record
class CallFrame(Record):
    struct_size: int
    extension: int
    api: int
    context: int
    stage: int
    operands: Values
    results: Values
    attribute_struct_size: int
    attribute_extension: int
    attribute_count: int
    attribute_types: int
    attribute_names: int
    attributes: int


@record
class NewError(Record):
    """XLA_FFI_Error_Create_Args."""

    struct_size: int
    extension: int
    message: int
    code: int


# Offsets in XLA's other structures.
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_VERSION = 8, 24, 24
BUFFER_DATA, ARRAY_DATA, API_CREATE_ERROR = 24, 16, 48


@record
class Port(Record):
    buffer: int  # its number among the operands and then the results
    argument: int  # where the image has its address


@record
class Shared(Record):
    """What all the calls of a process share."""

    workplaces: int  # the head of a list that only grows
    allocator: Allocator
    no_memory: AddressWord  # a message


@record
class Target(Record):
    """What a custom call runs: an entry, or a function of Python's; or else it only fails.

    The call's one attribute is an array of T and N.
    """

    shared: int
    call: EmbeddedCall
    ports: Records
    copies: int  # the head of a list of workplaces, whose scratchpads are working copies of the image
    python: int  # it takes the frame, T and N, and returns 0 or a message
    complaint: AddressWord  # the message of any other failure
