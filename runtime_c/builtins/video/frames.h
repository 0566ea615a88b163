// Frames between GStreamer's layout, whose rows are padded, and tensors, whose rows are not.
#pragma once

#include <gst/video/video.h>

#include "gst.h"
#include "planes.h"

namespace dflow::video {

struct Unmap {
  void operator()(GstVideoFrame* frame) const {
    gst_video_frame_unmap(frame);
    delete frame;
  }
};

// It holds a reference to the buffer.
using Frame = std::unique_ptr<GstVideoFrame, Unmap>;

inline Frame Map(const GstVideoInfo& info, GstBuffer* buffer, GstMapFlags flags) {
  auto frame = std::make_unique<GstVideoFrame>();
  if (!gst_video_frame_map(frame.get(), const_cast<GstVideoInfo*>(&info), buffer, flags))
    throw Error(DFLOW_E_CODEC_FAILED, "a frame is smaller than its caps say");
  return Frame(frame.release());
}

// A camera or a hardware decoder has only so many buffers, and would stop while a UDF keeps them.
inline bool MayBeKept(GstBuffer* buffer) {
  if (gst_buffer_n_memory(buffer) != 1 ||
      !gst_memory_is_type(gst_buffer_peek_memory(buffer, 0), GST_ALLOCATOR_SYSMEM)) {
    return false;
  }
  if (buffer->pool == nullptr) return true;
  GstStructure* config = gst_buffer_pool_get_config(buffer->pool);
  guint most = 0;
  gst_buffer_pool_config_get_params(config, nullptr, nullptr, nullptr, &most);
  gst_structure_free(config);
  return most == 0;
}

// It shares the buffer where the layout allows.
inline FlowMsg ToTensor(const MetaContext& context, const GstVideoInfo& info, Ref<GstBuffer> buffer) {
  const bool is_rgb = GST_VIDEO_INFO_FORMAT(&info) == GST_VIDEO_FORMAT_RGB;
  const bool is_ours =
      gst_buffer_is_writable(buffer.get()) && gst_buffer_is_all_memory_writable(buffer.get());
  const bool may_keep = MayBeKept(buffer.get());
  Frame frame = Map(info, buffer.get(), is_ours && may_keep ? GST_MAP_READWRITE : GST_MAP_READ);
  const auto data = [&](int plane) { return static_cast<uint8_t*>(frame->data[plane]); };
  const std::vector<int64_t> shape = FrameShape(is_rgb, info.height, info.width);
  const int* strides = frame->info.stride;
  const bool is_tight = is_rgb ? strides[0] == 3 * info.width
                               : (info.height | info.width) % 2 == 0 && strides[0] == info.width &&
                                     strides[1] == info.width &&
                                     data(1) == data(0) + ptrdiff_t{info.height} * info.width;
  if (is_tight && may_keep) {
    const dflow_foreign memory = {
        data(0), is_ours, [](void* held) { Unmap()(static_cast<GstVideoFrame*>(held)); }, frame.get()};
    dflow_msg* msg = detail::api->wrap_tensor(nullptr, DFLOW_UINT8, static_cast<int32_t>(shape.size()),
                                              shape.data(), &memory);
    if (msg == nullptr) throw Error(DFLOW_E_MEMORY, "there is no memory for a frame");
    frame.release();
    return FlowMsg::Adopt(msg);
  }
  const uint8_t* const planes[] = {data(0), data(1)};
  return CopyToTensor(context, is_rgb, info.height, info.width, planes, strides);
}

}  // namespace dflow::video
