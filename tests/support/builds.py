"""A C++ UDF that compiles at once, for the tests of building."""

import dflowc as df

# It includes only the C ABI's header, which is quick to compile, and gives the macro ANSWER as one byte.
CONSTANT = """
    #include <dflow/udf.h>
    static const dflow_api* api;
    static int32_t Create(dflow_node* node, void** self) { *self = node; return 0; }
    static int32_t Call(void* node, const void*, dflow_call* call, dflow_msg* const*, uint32_t) {
      dflow_msg* msg = api->alloc_raw(static_cast<dflow_node*>(node), DFLOW_MSG_RAW, 1);
      *static_cast<char*>(api->mutable_data(msg)) = ANSWER;
      api->set_output(call, 0, msg);
      api->release(msg);
      return 0;
    }
    static const dflow_proc proc = {"__call__", Call, nullptr, false};
    static const dflow_factory factory = {"Constant", DFLOW_SINGLE_FUNC, false, &proc, 1, Create, 0, 0, 0, 0};
    static const dflow_factory* factories[] = {&factory};
    static const dflow_library library = {DFLOW_ABI_VERSION, 1, factories};
    extern "C" __attribute__((visibility("default"))) const dflow_library* dflow_library_entry(const dflow_api* a) {
      api = a;
      return &library;
    }
"""


def constant(source, **options):
    return df.graph(lambda x: df.cpp_udf(source, "Constant", **options)()(x))


def answer(graph):
    return graph.run(None)[0]


BUILD = "from support.udfs import same, through; print(through(same).run(7))"
