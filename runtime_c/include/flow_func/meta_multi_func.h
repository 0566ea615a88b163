// dflow::MetaMultiFunc and FLOW_FUNC_REGISTRAR, with all the rest of the C++ API.
#ifndef FLOW_FUNC_META_MULTI_FUNC_H_
#define FLOW_FUNC_META_MULTI_FUNC_H_

#include <flow_func/meta_flow_func.h>

#endif  // FLOW_FUNC_META_MULTI_FUNC_H_
