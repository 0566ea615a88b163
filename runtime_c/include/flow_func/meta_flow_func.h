// dflow::MetaFlowFunc and REGISTER_FLOW_FUNC, with all the rest of the C++ API.
#ifndef FLOW_FUNC_META_FLOW_FUNC_H_
#define FLOW_FUNC_META_FLOW_FUNC_H_

#include <flow_func/detail/multi_func.h>
#include <flow_func/detail/single_func.h>
#include <flow_func/flow_func_log.h>

#endif  // FLOW_FUNC_META_FLOW_FUNC_H_
