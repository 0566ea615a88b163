// An RTSP server with a thread of its own. The sinks of a process that name one address share it.
#pragma once

#include <gst/rtsp-server/rtsp-server.h>

#include <map>
#include <mutex>
#include <set>

#include "gst.h"

namespace dflow::video {

class RtspServer {
 public:
  static std::shared_ptr<RtspServer> At(const std::string& host, int port) {
    // Never destroyed, since a loader that was abandoned may still come here at exit.
    static auto& mutex = *new std::mutex;
    static auto& servers = *new std::map<std::pair<std::string, int>, std::weak_ptr<RtspServer>>;
    const std::lock_guard lock(mutex);
    std::shared_ptr<RtspServer> server = servers[{host, port}].lock();
    if (server == nullptr) servers[{host, port}] = server = std::make_shared<RtspServer>(host, port);
    return server;
  }

  RtspServer(const std::string& host, int port) : server_(gst_rtsp_server_new()) {
    gst_rtsp_server_set_address(server_.get(), host.c_str());
    gst_rtsp_server_set_service(server_.get(), std::to_string(port).c_str());
    // By default all clients share one thread, and one that waits for a first frame would hold up the others.
    gst_rtsp_thread_pool_set_max_threads(
        Ref<GstRTSPThreadPool>(gst_rtsp_server_get_thread_pool(server_.get())).get(), kMostThreads);
    GError* refusal = nullptr;
    listener_ = gst_rtsp_server_create_source(server_.get(), nullptr, &refusal);
    if (listener_ == nullptr) {
      const Ref<GError> error(refusal);
      const bool is_barred = g_error_matches(error.get(), G_IO_ERROR, G_IO_ERROR_PERMISSION_DENIED);
      throw Error(is_barred ? DFLOW_E_PERMISSION_DENIED : DFLOW_E_CONNECTION_FAILED,
                  "it cannot listen on " + host + ":" + std::to_string(port) + ": " +
                      (error ? error->message : "") +
                      "\nhint: give it a free port, and an address of this machine");
    }
    GMainContext* context = g_main_context_new();
    g_source_attach(listener_, context);
    GSource* sweeper = g_timeout_source_new_seconds(5);
    g_source_set_callback(sweeper, ForgetSilentClients, gst_rtsp_server_get_session_pool(server_.get()),
                          g_object_unref);
    g_source_attach(sweeper, context);
    g_source_unref(sweeper);
    loop_ = g_main_loop_new(context, false);
    g_main_context_unref(context);
    thread_ = std::thread(g_main_loop_run, loop_);
  }

  ~RtspServer() {
    FinishOrLeave("the RTSP server", [server = std::move(server_), listener = listener_, loop = loop_,
                                      thread = std::move(thread_)]() mutable {
      // From inside the loop: a request to quit is lost if it comes before the loop has begun.
      GSource* last = g_idle_source_new();
      g_source_set_callback(last, Quit, loop, nullptr);
      g_source_attach(last, g_main_loop_get_context(loop));
      g_source_unref(last);
      thread.join();
      g_source_destroy(listener);
      g_source_unref(listener);
      gst_rtsp_server_client_filter(
          server.get(), [](GstRTSPServer*, GstRTSPClient*, gpointer) { return GST_RTSP_FILTER_REMOVE; },
          nullptr);
      g_main_loop_unref(loop);
      server.reset();
    });
  }

  // Takes the factory.
  void Mount(const std::string& path, Ref<GstRTSPMediaFactory> factory) {
    const std::lock_guard lock(mutex_);
    if (!paths_.insert(path).second)
      throw Error(DFLOW_E_OPTION,
                  "another sink serves " + path + " on its port\nhint: give each its own path= or port");
    gst_rtsp_mount_points_add_factory(Mounts().get(), path.c_str(), factory.release());
  }

  void Unmount(const std::string& path) {
    const std::lock_guard lock(mutex_);
    paths_.erase(path);
    gst_rtsp_mount_points_remove_factory(Mounts().get(), path.c_str());
  }

 private:
  static constexpr int kMostThreads = 64;

  static gboolean ForgetSilentClients(gpointer sessions) {
    gst_rtsp_session_pool_cleanup(static_cast<GstRTSPSessionPool*>(sessions));
    return G_SOURCE_CONTINUE;
  }

  static gboolean Quit(gpointer loop) {
    g_main_loop_quit(static_cast<GMainLoop*>(loop));
    return G_SOURCE_REMOVE;
  }

  Ref<GstRTSPMountPoints> Mounts() const {
    return Ref<GstRTSPMountPoints>(gst_rtsp_server_get_mount_points(server_.get()));
  }

  Ref<GstRTSPServer> server_;
  GSource* listener_ = nullptr;
  GMainLoop* loop_ = nullptr;
  std::thread thread_;
  std::mutex mutex_;
  std::set<std::string> paths_;
};

}  // namespace dflow::video
