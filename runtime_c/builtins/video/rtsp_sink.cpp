// df.video.rtsp_sink: frames to whoever is watching.
//
// The encoder exists only while a client does, and all clients share it. A frame that it has no room for is
// left out, so a call never waits.
#include <gst/app/gstappsrc.h>

#include <condition_variable>
#include <tuple>

#include "frames.h"
#include "pipeline.h"
#include "rgb_frame.h"
#include "rtsp_server.h"

namespace dflow::video {
namespace {

constexpr guint64 kMostWaitingFrames = 4;
constexpr std::chrono::seconds kLongestStop(5);
constexpr const char* kFeedKey = "dflow-feed";

// The pipeline that frames go to now. The server's threads replace it as clients come and go.
struct Feed {
  Ref<GstAppSrc> Source() {
    const std::lock_guard lock(mutex);
    return Ref<GstAppSrc>(source != nullptr ? GST_APP_SRC(g_object_ref(source.get())) : nullptr);
  }

  Ref<GstRTSPMedia> Media() {
    const std::lock_guard lock(mutex);
    return Ref<GstRTSPMedia>(media != nullptr ? GST_RTSP_MEDIA(g_object_ref(media.get())) : nullptr);
  }

  void AwaitEndOf(const GstRTSPMedia* stopping) {
    std::unique_lock lock(mutex);
    ended.wait_for(lock, kLongestStop, [&] { return media.get() != stopping; });
  }

  std::mutex mutex;
  std::condition_variable ended;
  Ref<GstElement> source;
  Ref<GstRTSPMedia> media;
};

using SharedFeed = std::shared_ptr<Feed>;

const SharedFeed& FeedOf(void* object) {
  return *static_cast<SharedFeed*>(g_object_get_data(G_OBJECT(object), kFeedKey));
}

void SetFeed(void* object, const SharedFeed& feed) {
  g_object_set_data_full(G_OBJECT(object), kFeedKey, new SharedFeed(feed),
                         [](gpointer held) { delete static_cast<SharedFeed*>(held); });
}

void OnLastClient(GstRTSPMedia* media) {
  Feed& feed = *FeedOf(media);
  const std::lock_guard lock(feed.mutex);
  // The next client may have come already.
  if (feed.media.get() == media) {
    feed.source.reset();
    feed.media.reset();
  }
  feed.ended.notify_all();
}

void OnFirstClient(GstRTSPMediaFactory* factory, GstRTSPMedia* media) {
  const SharedFeed& feed = FeedOf(factory);
  const Ref<GstElement> bin(gst_rtsp_media_get_element(media));
  SetFeed(media, feed);
  // After the factory's own handler, which makes it forget the media.
  g_signal_connect_after(media, "unprepared", G_CALLBACK(OnLastClient), nullptr);
  const std::lock_guard lock(feed->mutex);
  feed->source.reset(gst_bin_get_by_name(GST_BIN(bin.get()), "frames"));
  feed->media.reset(GST_RTSP_MEDIA(g_object_ref(media)));
}

void OnReply(GstRTSPClient* client, GstRTSPContext*, GstRTSPMessage*, GstRTSPMedia* media) {
  g_signal_handlers_disconnect_by_data(client, media);
}

// Keeps the media running until this thread's request has its reply. False if the media has begun to stop.
bool HoldForRequest(GstRTSPMedia* media) {
  GstRTSPContext* request = gst_rtsp_context_get_current();
  const Ref<GstRTSPThreadPool> pool(gst_rtsp_client_get_thread_pool(request->client));
  GstRTSPThread* thread = gst_rtsp_thread_pool_get_thread(pool.get(), GST_RTSP_THREAD_TYPE_MEDIA, request);
  if (thread == nullptr || !gst_rtsp_media_prepare(media, thread)) return false;
  const GClosureNotify let_go = [](gpointer held, GClosure*) {
    gst_rtsp_media_unprepare(Ref<GstRTSPMedia>(GST_RTSP_MEDIA(held)).get());
  };
  g_signal_connect_data(request->client, "send-message", G_CALLBACK(OnReply), g_object_ref(media), let_go,
                        GConnectFlags{});
  return true;
}

// Clients share a pipeline by the URL that they ask for, and there must be only one, whatever they add to it.
// The factory looks this key up next, and would refuse the client if it found a media that is stopping.
gchar* OneKey(GstRTSPMediaFactory* factory, const GstRTSPUrl*) {
  Feed& feed = *FeedOf(factory);
  const Ref<GstRTSPMedia> media = feed.Media();
  if (media != nullptr && !HoldForRequest(media.get())) feed.AwaitEndOf(media.get());
  return g_strdup("frames");
}

// The source stamps a frame with the time since it began to play. Until it plays it does not know when that
// is, and would stamp the machine's uptime, for which the clients would then have to wait.
bool IsPlaying(GstAppSrc* source) {
  GstState state = GST_STATE_NULL;
  gst_element_get_state(GST_ELEMENT(source), &state, nullptr, 0);
  return state == GST_STATE_PLAYING;
}

GType FactoryType() {
  static const GType type = [] {
    // A name of this library's own, since another build of it may be in the process.
    const std::string name = TakeText(g_strdup_printf("DflowFactory%p", reinterpret_cast<void*>(&OneKey)));
    const GClassInitFunc init = [](gpointer base, gpointer) {
      GST_RTSP_MEDIA_FACTORY_CLASS(base)->gen_key = OneKey;
    };
    return g_type_register_static_simple(GST_TYPE_RTSP_MEDIA_FACTORY, name.c_str(),
                                         sizeof(GstRTSPMediaFactoryClass), init, sizeof(GstRTSPMediaFactory),
                                         nullptr, GTypeFlags{});
  }();
  return type;
}

GstVideoInfo InfoOf(const RgbFrame& frame, double fps) {
  GstVideoInfo info;
  gst_video_info_set_format(&info, GST_VIDEO_FORMAT_RGB, static_cast<guint>(frame.Width()),
                            static_cast<guint>(frame.Height()));
  gst_util_double_to_fraction(fps, &info.fps_n, &info.fps_d);
  std::tie(info.par_n, info.par_d) = frame.PixelAspectRatio();
  return info;
}

// A copy, which is a small part of what encoding costs, and keeps the run's memory out of the encoder's
// hands.
Ref<GstBuffer> ToBuffer(const RgbFrame& frame, const GstVideoInfo& info) {
  Ref<GstBuffer> buffer(gst_buffer_new_allocate(nullptr, info.size, nullptr));
  const Frame mapped = Map(info, buffer.get(), GST_MAP_WRITE);
  frame.CopyTo(static_cast<uint8_t*>(mapped->data[0]), static_cast<size_t>(info.stride[0]));
  return buffer;
}

class RtspSink : public MetaFlowFunc {
 public:
  int32_t Init() override {
    StartGStreamer();
    const Recipe recipe(*context_);
    // Tried once here, so that a missing element fails the start, and not each client.
    const Pipeline trial(recipe);
    fps_ = Attribute<double>(*context_, "fps");
    path_ = Attribute<std::string>(*context_, "path");

    Ref<GstRTSPMediaFactory> factory(GST_RTSP_MEDIA_FACTORY(g_object_new(FactoryType(), nullptr)));
    gst_rtsp_media_factory_set_launch(factory.get(), ("( " + recipe.launch + " )").c_str());
    gst_rtsp_media_factory_set_shared(factory.get(), true);
    // UDP would open ports on every address, and send to whichever one a client names.
    gst_rtsp_media_factory_set_protocols(factory.get(), GST_RTSP_LOWER_TRANS_TCP);
    SetFeed(factory.get(), feed_);
    g_signal_connect(factory.get(), "media-configure", G_CALLBACK(OnFirstClient), nullptr);
    auto server =
        RtspServer::At(Attribute<std::string>(*context_, "host"), Attribute<int>(*context_, "port"));
    server->Mount(path_, std::move(factory));
    server_ = std::move(server);
    return FLOW_FUNC_SUCCESS;
  }

  int32_t Proc(const std::vector<FlowMsg>& inputs) override {
    const RgbFrame frame(inputs[0]);
    GstVideoInfo info = InfoOf(frame, fps_);
    const Ref<GstAppSrc> source = feed_->Source();
    const guint64 room = kMostWaitingFrames * inputs[0].GetTensor().GetDataSize();
    if (source == nullptr || !IsPlaying(source.get()) ||
        gst_app_src_get_current_level_bytes(source.get()) >= room)
      return FLOW_FUNC_SUCCESS;
    const Ref<GstCaps> caps(gst_video_info_to_caps(&info));
    const Ref<GstSample> sample(gst_sample_new(ToBuffer(frame, info).get(), caps.get(), nullptr, nullptr));
    // It refuses only while its clients are coming or going.
    gst_app_src_push_sample(source.get(), sample.get());
    return FLOW_FUNC_SUCCESS;
  }

  ~RtspSink() override {
    if (server_ == nullptr) return;
    server_->Unmount(path_);
    if (const Ref<GstAppSrc> source = feed_->Source()) gst_app_src_end_of_stream(source.get());
  }

 private:
  double fps_ = 0;
  std::string path_;
  SharedFeed feed_ = std::make_shared<Feed>();
  std::shared_ptr<RtspServer> server_;
};

}  // namespace
}  // namespace dflow::video

REGISTER_FLOW_FUNC("_BuiltIn_VideoRtspSink", dflow::video::RtspSink);
