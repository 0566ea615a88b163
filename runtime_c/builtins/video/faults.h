// From GStreamer's errors to ours.
#pragma once

#include <cerrno>
#include <cstring>

#include "gst.h"

namespace dflow::video {

constexpr char kInstallHint[] =
    "install the GStreamer plugin that has it; `dflowc doctor` says which are missing";

inline bool IsOfClass(GstObject* element, const char* word) {
  const char* words = GST_IS_ELEMENT(element)
                          ? gst_element_get_metadata(GST_ELEMENT(element), GST_ELEMENT_METADATA_KLASS)
                          : nullptr;
  return words != nullptr && std::strstr(words, word) != nullptr;
}

inline Fault FaultOfLaunch(const GError& error) {
  if (g_error_matches(&error, GST_PARSE_ERROR, GST_PARSE_ERROR_NO_SUCH_ELEMENT))
    return {DFLOW_E_PLUGIN_MISSING, std::string("GStreamer has ") + error.message, kInstallHint};
  const bool is_mismatch = g_error_matches(&error, GST_PARSE_ERROR, GST_PARSE_ERROR_LINK);
  return {is_mismatch ? DFLOW_E_TYPE : DFLOW_E_OPTION,
          std::string("its launch string is refused: ") + error.message,
          "it must be as gst-launch-1.0 takes it, and end in raw video, without a sink"};
}

inline Fault FaultOfNetwork(const GError& error, const GstStructure* details) {
  guint status = 0;
  for (const char* field : {"http-status-code", "rtsp-status-code"}) {
    if (details != nullptr && status == 0) gst_structure_get_uint(details, field, &status);
  }
  if (error.code == GST_RESOURCE_ERROR_NOT_AUTHORIZED || status == 401 || status == 403)
    return {DFLOW_E_PERMISSION_DENIED, error.message, "check the user and the password in the URL"};
  if (status == 404 || status == 410)
    return {DFLOW_E_FILE_NOT_FOUND, error.message, "check the path in the URL"};
  return {
      DFLOW_E_CONNECTION_FAILED, error.message,
      error.code == GST_RESOURCE_ERROR_SEEK ? "download the file, or put its index first (faststart)" : ""};
}

// `missing` is what a decoder has said that it has no plugin for, or empty.
inline Fault FaultOfMessage(GstMessage* message, const GError& error, const std::string& debug,
                            const std::string& missing) {
  const GstStructure* details = nullptr;
  gst_message_parse_error_details(message, &details);
  gint flow = GST_FLOW_OK;
  if (details != nullptr) gst_structure_get_int(details, "flow-return", &flow);
  const bool is_network = IsOfClass(GST_MESSAGE_SRC(message), "Network");
  if (is_network && error.domain == GST_RESOURCE_ERROR) return FaultOfNetwork(error, details);
  // souphttpsrc says no more than this of a connection that was refused or has broken.
  if (is_network && flow == GST_FLOW_ERROR) return {DFLOW_E_CONNECTION_FAILED, "the connection failed", ""};
  if (g_error_matches(&error, GST_RESOURCE_ERROR, GST_RESOURCE_ERROR_NO_SPACE_LEFT))
    return {DFLOW_E_MEMORY, error.message, "free some space"};
  if (flow == GST_FLOW_NOT_NEGOTIATED ||
      g_error_matches(&error, GST_CORE_ERROR, GST_CORE_ERROR_NEGOTIATION) ||
      g_error_matches(&error, GST_STREAM_ERROR, GST_STREAM_ERROR_FORMAT) ||
      g_error_matches(&error, GST_RESOURCE_ERROR, GST_RESOURCE_ERROR_SETTINGS)) {
    return {DFLOW_E_TYPE, "its elements cannot agree on a format", "check the caps in the launch string"};
  }
  if (error.domain == GST_RESOURCE_ERROR) {
    // Elements tell the system's reason only in their text.
    for (const int number : {EACCES, EPERM, EROFS, EDQUOT, EFBIG, ENOENT}) {
      if (debug.find(g_strerror(number)) != std::string::npos)
        return {CodeOfErrno(number), g_strerror(number),
                number == EDQUOT || number == EFBIG ? "free some space" : ""};
    }
    return {error.code == GST_RESOURCE_ERROR_BUSY ? DFLOW_E_PERMISSION_DENIED : DFLOW_E_FILE_NOT_FOUND,
            error.message, ""};
  }
  const bool lacks_plugin = g_error_matches(&error, GST_CORE_ERROR, GST_CORE_ERROR_MISSING_PLUGIN) ||
                            g_error_matches(&error, GST_STREAM_ERROR, GST_STREAM_ERROR_CODEC_NOT_FOUND);
  if ((lacks_plugin || flow == GST_FLOW_NOT_LINKED) && !missing.empty())
    return {DFLOW_E_PLUGIN_MISSING, "GStreamer has no " + missing, kInstallHint};
  // rtspsrc says this when its server refuses to set up any stream.
  if (lacks_plugin && is_network)
    return {DFLOW_E_CONNECTION_FAILED, "the server offers no stream by this transport",
            "try the other transport="};
  return {DFLOW_E_CODEC_FAILED,
          lacks_plugin || flow == GST_FLOW_NOT_LINKED ? "it holds no video" : error.message, ""};
}

// What an element message says that there is no plugin for, if that could be video; else empty.
inline std::string MissingPlugin(GstMessage* message) {
  const GstStructure* content = gst_message_get_structure(message);
  if (content == nullptr || !gst_structure_has_name(content, "missing-plugin")) return "";
  const GValue* detail = gst_structure_get_value(content, "detail");
  const char* name = gst_structure_get_string(content, "name");
  if (detail != nullptr && GST_VALUE_HOLDS_CAPS(detail)) {
    const std::string caps = TakeText(gst_caps_to_string(gst_value_get_caps(detail)));
    const auto starts = [&](const char* prefix) { return g_str_has_prefix(caps.c_str(), prefix); };
    if (!starts("video/") && !starts("image/") && !starts("application/x-rtp")) return "";
  }
  return name != nullptr ? name : "plugin for it";
}

}  // namespace dflow::video
