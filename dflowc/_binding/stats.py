"""The runtime's enumerators that appear in its statistics."""

from dflowc._binding.native import lib

# A call's `activity`.
WORKS, LACKS_ROOM, LACKS_PARTNER = lib.DFRT_WORKS, lib.DFRT_LACKS_ROOM, lib.DFRT_LACKS_PARTNER

MESSAGE_TYPES = {
    lib.DFLOW_MSG_TENSOR: "tensor",
    lib.DFLOW_MSG_TENSOR_LIST: "list",
    lib.DFLOW_MSG_OBJECT: "object",
    lib.DFLOW_MSG_NONE: "None",
}
