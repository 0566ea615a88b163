// printf-style logging, which arrives in Python's logging under "dflowc.<node>".
//
// Each line of code may log 100 times a second for each replica of a node. How many more were suppressed is
// said with the next one that it logs, or else when the node closes.
#ifndef FLOW_FUNC_FLOW_FUNC_LOG_H_
#define FLOW_FUNC_FLOW_FUNC_LOG_H_

#include <flow_func/detail/log.h>

// The static's address stands for the line of code.
#define FLOW_FUNC_LOG(level, ...)                                  \
  do {                                                             \
    static char flow_func_log_site;                                \
    ::dflow::detail::Log(&flow_func_log_site, level, __VA_ARGS__); \
  } while (false)

#define FLOW_FUNC_LOG_DEBUG(...) FLOW_FUNC_LOG(DFLOW_LOG_DEBUG, __VA_ARGS__)
#define FLOW_FUNC_LOG_INFO(...) FLOW_FUNC_LOG(DFLOW_LOG_INFO, __VA_ARGS__)
#define FLOW_FUNC_LOG_WARN(...) FLOW_FUNC_LOG(DFLOW_LOG_WARNING, __VA_ARGS__)
#define FLOW_FUNC_LOG_ERROR(...) FLOW_FUNC_LOG(DFLOW_LOG_ERROR, __VA_ARGS__)

#endif  // FLOW_FUNC_FLOW_FUNC_LOG_H_
