"""ONNX Runtime's C interface, and the records that the operator's compiled code reads."""

from rnnl.engines.cpu.abi.call_records import HostTeam
from rnnl.engines.cpu.abi.fields import AddressWord, Record, Records, record
from rnnl.hosts.objects.records import Variants
from rnnl.hosts.records import Allocator, EmbeddedCall, Workplace

# Places in the table OrtApi, which only ever grows at its end.
CREATE_STATUS, CREATE_DOMAIN, ADD_TO_DOMAIN, ADD_DOMAIN = 0, 26, 27, 28
GET_DATA, GET_RANK, GET_DIMS, GET_SHAPE, RELEASE_SHAPE = 51, 61, 62, 65, 99
GET_ATTRIBUTE, GET_INPUT, GET_OUTPUT, RELEASE_STATUS = 86, 90, 91, 93
PARALLEL_FOR, BORROW_DIMS = 274, 414
API_VERSION, BORROWING_VERSION = 17, 24  # the first with PARALLEL_FOR, and with BORROW_DIMS

FAIL, INVALID_ARGUMENT = 1, 2
FLOAT, INT32 = 1, 6

INPUTS, OUTPUTS, LENGTHS = 4, 3, 1  # how many the operator has, and the input that is not of floats
MAX_RANK = 4
STEPS, BATCH = -1, -2  # among a port's dims


@record
class CustomOp(Record):
    """OrtCustomOp as of API_VERSION, and then what its functions read."""

    version: int
    create_kernel_v1: int
    get_name: int
    get_provider: int
    get_input_type: int
    get_input_count: int
    get_output_type: int
    get_output_count: int
    compute_v1: int
    destroy_kernel: int
    input_is_optional: int
    output_is_optional: int
    get_input_memory_type: int
    get_least_inputs: int
    inputs_are_alike: int
    get_least_outputs: int
    outputs_are_alike: int
    create_kernel: int
    compute: int
    infer_shapes: int
    get_first_version: int
    get_last_version: int

    name: AddressWord


@record
class OrtWorkplace(Record):
    """A workplace with what ONNX Runtime needs. A Buffer for each node's working copy of its image follows."""

    common: Workplace
    api: int
    context: int  # of the call
    dims: int  # MAX_RANK of them
    second_dim: int
    third_dim: int
    fourth_dim: int


@record
class Shared(Record):
    """What the nodes of a session share."""

    workplaces: int  # the head of a list that only grows
    workplace_bytes: int
    host: HostTeam
    api: int
    allocator: Allocator
    borrows_dims: int
    no_memory: AddressWord  # a message


@record
class Port(Record):
    """An input or an output that a node has."""

    index: int
    argument: int  # where the image has its address
    rank: int
    dims: AddressWord
    complaint: AddressWord  # the message for another shape
    code: int  # and its status


@record
class Node(Record):
    """One node of a graph. To ONNX Runtime, it is a kernel."""

    shared: AddressWord
    copy: int  # where a workplace has the Buffer of its image
    has_run: int
    call: EmbeddedCall
    lengths: int  # where the image has their address, or 0
    inputs: Records  # of Port, the sequence first
    outputs: Records
    bad_length: AddressWord  # a message


@record
class ExportedOperator(Record):
    """All that an exported library has."""

    table: CustomOp  # first, so that ONNX Runtime's pointer leads here
    variants: Variants  # each has the nodes as its payload
    shared: AddressWord
    nodes: int  # those of the variant that was chosen
    node_count: int
    domain: AddressWord  # texts, as are the rest
    key: AddressWord
    too_old: AddressWord
    no_processor: AddressWord
    unknown_node: AddressWord
