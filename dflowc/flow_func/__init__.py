"""The low-level API: the C++ one in snake case, for a `@df.pyflow` class. `from dflowc import flow_func as ff`."""

from dflowc._binding.low_level.balance import AffinityPolicy, BalanceConfig, BalanceWeight, OutOptions
from dflowc._binding.low_level.context import FlowMsgQueue, MetaContext, MetaParams, MetaRunContext
from dflowc._binding.low_level.message import FlowBufferFactory, FlowFlag, FlowMsg, MsgType, Tensor
from dflowc._binding.low_level.statuses import (
    FLOW_FUNC_ERR_ATTR_NOT_EXISTS,
    FLOW_FUNC_ERR_ATTR_NOT_EXITS,
    FLOW_FUNC_ERR_END_OF_STREAM,
    FLOW_FUNC_ERR_INIT_AGAIN,
    FLOW_FUNC_ERR_PARAM_INVALID,
    FLOW_FUNC_ERR_PROC_PENDING,
    FLOW_FUNC_ERR_TIME_OUT_ERROR,
    FLOW_FUNC_ERR_USER_DEFINE_START,
    FLOW_FUNC_FAILED,
    FLOW_FUNC_SUCCESS,
)
from dflowc._binding.low_level.wrappers import init_wrapper, proc_wrapper

__all__ = [
    "FLOW_FUNC_ERR_ATTR_NOT_EXISTS",
    "FLOW_FUNC_ERR_ATTR_NOT_EXITS",
    "FLOW_FUNC_ERR_END_OF_STREAM",
    "FLOW_FUNC_ERR_INIT_AGAIN",
    "FLOW_FUNC_ERR_PARAM_INVALID",
    "FLOW_FUNC_ERR_PROC_PENDING",
    "FLOW_FUNC_ERR_TIME_OUT_ERROR",
    "FLOW_FUNC_ERR_USER_DEFINE_START",
    "FLOW_FUNC_FAILED",
    "FLOW_FUNC_SUCCESS",
    "AffinityPolicy",
    "BalanceConfig",
    "BalanceWeight",
    "FlowBufferFactory",
    "FlowFlag",
    "FlowMsg",
    "FlowMsgQueue",
    "MetaContext",
    "MetaParams",
    "MetaRunContext",
    "MsgType",
    "OutOptions",
    "Tensor",
    "init_wrapper",
    "proc_wrapper",
]

# Pickles then name the public module, which stays.
for _name in __all__:
    if callable(globals()[_name]) and globals()[_name].__module__.startswith("dflowc._binding."):
        globals()[_name].__module__ = __name__
