// The list that a library's static initialisers fill, and the one exported function that the loader reads it
// through.
//
// The list belongs to the library and not to the runtime, since dlclose() often unloads nothing: the
// initialisers would then not run for the next dlopen().
#pragma once

#include <flow_func/detail/instance.h>

#include <list>
#include <memory>

namespace dflow::detail {

struct Registration {
  void AddProc(const std::string& proc_name, decltype(dflow_proc::call) call,
               std::shared_ptr<const void> data, bool takes_queues = false) {
    if (takes_queues) factory.kind = DFLOW_MULTI_FUNC_WITH_QUEUES;
    procs.push_back({proc_names.emplace_back(proc_name).c_str(), call, data.get(), takes_queues});
    proc_data.push_back(std::move(data));
    factory.procs = procs.data();
    factory.proc_count = static_cast<uint32_t>(procs.size());
  }

  std::string name;
  dflow_factory factory = {};
  std::vector<dflow_proc> procs;
  std::list<std::string> proc_names;
  std::vector<std::shared_ptr<const void>> proc_data;
};

struct Library {
  // The same class under the same name may be registered in several statements.
  template <typename Func>
  Registration& Register(const std::string& name, dflow_factory_kind kind, int32_t (*init)(void*)) {
    for (Registration& known : registrations) {
      if (known.name == name && known.factory.create == InstanceOf<Func>::Create) return known;
    }
    Registration& added = registrations.emplace_back();
    added.name = name;
    added.factory.name = added.name.c_str();
    added.factory.kind = kind;
    added.factory.create = InstanceOf<Func>::Create;
    added.factory.init = init;
    added.factory.destroy = Instance::Destroy;
    factories.push_back(&added.factory);
    contents = {DFLOW_ABI_VERSION, static_cast<uint32_t>(factories.size()), factories.data()};
    return added;
  }

  std::list<Registration> registrations;
  std::vector<const dflow_factory*> factories;
  dflow_library contents = {DFLOW_ABI_VERSION, 0, nullptr};
};

FLOW_FUNC_PER_LIBRARY inline Library& ThisLibrary() {
  static Library library;
  return library;
}

}  // namespace dflow::detail

extern "C" __attribute__((used, visibility("default"))) inline const dflow_library* dflow_library_entry(
    const dflow_api* api) {
  // Only the first time, since other nodes of this library may be running by the second.
  if (dflow::detail::api != api) dflow::detail::api = api;
  return &dflow::detail::ThisLibrary().contents;
}

#define FLOW_FUNC_JOIN_TOKENS(first, second) first##second
#define FLOW_FUNC_NUMBERED(prefix, number) FLOW_FUNC_JOIN_TOKENS(prefix, number)
#define FLOW_FUNC_UNIQUE_NAME FLOW_FUNC_NUMBERED(flow_func_registration_, __COUNTER__)
