// The bridge as a Python module. It shares a library with the cffi extension, and is imported with that.
#include "calling.h"
#include "port.h"

// What the other files add to the module.
extern PyMethodDef dfpy_call_methods[], dfpy_batch_methods[], dfpy_context_methods[], dfpy_mail_methods[],
    dfpy_future_methods[], dfpy_sample_methods[], dfpy_termination_methods[], dfpy_call_handle_methods[];
extern PyTypeObject dfpy_memory_type, dfpy_window_type, dfpy_ticket_type, dfpy_loop_queue_type,
    dfpy_call_site_type, dfpy_call_handle_type;

extern PyMethodDef dfpy_open_call_methods[];
extern PyTypeObject dfpy_open_call_type;

static const dfrt_interpreter interpreter = {
    &dfpy_steps,     dfpy_enter,     dfpy_leave,    dfpy_end_thread,  dfpy_abort_call, dfpy_pack_for_node,
    dfpy_pack_cause, dfpy_run_model, dfpy_run_loop, dfpy_resume_task, dfpy_cancel_task};

static PyObject* configure(PyObject* Py_UNUSED(module), PyObject* const* args, Py_ssize_t Py_UNUSED(count)) {
  Py_XSETREF(dfpy_skip, Py_NewRef(args[0]));
  Py_XSETREF(dfpy_hooks, Py_NewRef(args[1]));
  Py_RETURN_NONE;
}

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "dflowc._binding._bridge",
    .m_size = -1,
    .m_methods =
        (PyMethodDef[]){
            DFPY_METHOD("configure", configure, METH_FASTCALL),
            DFPY_METHOD("bar_workers", dfpy_bar_workers, METH_NOARGS),
            {0},
        },
};

static bool install(void) {
  if (!dfpy_import_numpy() || !dfpy_init_dtypes() || !dfpy_init_packing()) return false;
  PyObject* module = PyModule_Create(&definition);
  const bool is_installed =
      module != NULL && PyModule_AddFunctions(module, dfpy_call_methods) == 0 &&
      PyModule_AddFunctions(module, dfpy_batch_methods) == 0 &&
      PyModule_AddFunctions(module, dfpy_context_methods) == 0 &&
      PyModule_AddFunctions(module, dfpy_open_call_methods) == 0 &&
      PyModule_AddType(module, &dfpy_open_call_type) == 0 &&
      PyModule_AddFunctions(module, dfpy_mail_methods) == 0 &&
      PyModule_AddFunctions(module, dfpy_future_methods) == 0 &&
      PyModule_AddFunctions(module, dfpy_sample_methods) == 0 &&
      PyModule_AddFunctions(module, dfpy_termination_methods) == 0 && PyType_Ready(&dfpy_memory_type) == 0 &&
      PyModule_AddType(module, &dfpy_port_type) == 0 && PyModule_AddType(module, &dfpy_window_type) == 0 &&
      PyModule_AddType(module, &dfpy_ticket_type) == 0 &&
      PyModule_AddType(module, &dfpy_loop_queue_type) == 0 &&
      PyModule_AddType(module, &dfpy_call_site_type) == 0 &&
      PyModule_AddFunctions(module, dfpy_call_handle_methods) == 0 &&
      PyModule_AddType(module, &dfpy_call_handle_type) == 0 &&
      PyDict_SetItemString(PyImport_GetModuleDict(), definition.m_name, module) == 0;
  Py_XDECREF(module);
  if (is_installed) dfrt_set_interpreter(&interpreter);
  return is_installed;
}

// The entry that cffi generates, under the name that generate_ffi.py gives it.
PyObject* dfpy_init_ffi(void);

// cffi tells a free-threaded Python that its extensions need no GIL. This one does: the GIL is what makes a
// reference count proof that an array has no other writer, and the only lock on a ticket or a window.
PyMODINIT_FUNC PyInit__ffi(void) {
  PyObject* module = install() ? dfpy_init_ffi() : NULL;
#ifdef Py_GIL_DISABLED
  if (module != NULL && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_USED) < 0) Py_CLEAR(module);
#endif
  return module;
}
