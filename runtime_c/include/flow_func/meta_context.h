// A single func's context: its parameters and its run context in one.
#ifndef FLOW_FUNC_META_CONTEXT_H_
#define FLOW_FUNC_META_CONTEXT_H_

#include <flow_func/meta_run_context.h>

namespace dflow {

using MetaContext = MetaRunContext;

}  // namespace dflow

#endif  // FLOW_FUNC_META_CONTEXT_H_
