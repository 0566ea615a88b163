// Errors that decodebin would lose.
//
// While decodebin tries out an element it hides that element's errors, and it stops hiding them only after
// the element's own thread has been let go. A demuxer that fails at once may so fail unheard, and the
// pipeline then waits for ever. What belongs to the trial is said on the thread that adds the element. So an
// error from any other thread goes straight to the pipeline's bus.
#pragma once

#include "gst.h"

namespace dflow::video {

class ErrorBypass {
 public:
  // For each element that is added to the pipeline, or to a bin in it, from now on.
  static void Install(GstElement* pipeline) {
    g_signal_connect(pipeline, "deep-element-added", G_CALLBACK(Interpose), nullptr);
  }

 private:
  ErrorBypass(GstElement* pipeline, GstElement* element)
      : pipelines_bus_(gst_element_get_bus(pipeline)), parents_bus_(gst_element_get_bus(element)) {}

  static void Interpose(GstElement* pipeline, GstBin* parent, GstElement* element, gpointer) {
    if (std::string_view(G_OBJECT_TYPE_NAME(parent)) != "GstDecodeBin") return;
    // Without "enable-async" it needs no descriptors.
    const Ref<GstBus> bus(
        GST_BUS(gst_object_ref_sink(g_object_new(GST_TYPE_BUS, "enable-async", FALSE, nullptr))));
    gst_bus_set_sync_handler(bus.get(), Route, new ErrorBypass(pipeline, element),
                             [](gpointer self) { delete static_cast<ErrorBypass*>(self); });
    gst_element_set_bus(element, bus.get());
  }

  static GstBusSyncReply Route(GstBus*, GstMessage* message, gpointer held) {
    const ErrorBypass& self = *static_cast<ErrorBypass*>(held);
    const bool is_final =
        GST_MESSAGE_TYPE(message) == GST_MESSAGE_ERROR && std::this_thread::get_id() != self.adder_;
    gst_bus_post((is_final ? self.pipelines_bus_ : self.parents_bus_).get(), message);
    return GST_BUS_DROP;
  }

  const Ref<GstBus> pipelines_bus_, parents_bus_;
  const std::thread::id adder_ = std::this_thread::get_id();
};

}  // namespace dflow::video
