// Frames between GStreamer's layout, whose rows are padded, and tensors, whose rows are not.
#ifndef DFLOW_VIDEO_FRAMES_H_
#define DFLOW_VIDEO_FRAMES_H_

#include <gst/video/video.h>

#include <cstring>

#include "gst.h"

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

struct Plane {
  size_t rows;
  size_t row_bytes;
  size_t stride;
};

// Where the target is a pixel wider or a row higher, the last is repeated.
inline void CopyPlane(const uint8_t* source, Plane from, uint8_t* target, Plane to, size_t pixel_bytes) {
  for (size_t row = 0; row < to.rows; ++row, target += to.stride) {
    const uint8_t* line = source + std::min(row, from.rows - 1) * from.stride;
    std::memcpy(target, line, from.row_bytes);
    if (to.row_bytes > from.row_bytes)
      std::memcpy(target + from.row_bytes, line + from.row_bytes - pixel_bytes, pixel_bytes);
  }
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

// RGB as [h w 3]; NV12 as [h * 3 / 2, w], with both made even. It shares the buffer where the layout allows.
inline FlowMsg ToTensor(const MetaContext& context, const GstVideoInfo& info, Ref<GstBuffer> buffer) {
  const bool is_rgb = GST_VIDEO_INFO_FORMAT(&info) == GST_VIDEO_FORMAT_RGB;
  const bool is_ours =
      gst_buffer_is_writable(buffer.get()) && gst_buffer_is_all_memory_writable(buffer.get());
  const bool may_keep = MayBeKept(buffer.get());
  Frame frame = Map(info, buffer.get(), is_ours && may_keep ? GST_MAP_READWRITE : GST_MAP_READ);
  const auto data = [&](int plane) { return static_cast<uint8_t*>(frame->data[plane]); };
  const auto stride = [&](int plane) { return static_cast<size_t>(frame->info.stride[plane]); };

  const Plane given = {static_cast<size_t>(info.height), static_cast<size_t>(info.width) * (is_rgb ? 3 : 1),
                       stride(0)};
  const size_t rows = is_rgb ? given.rows : GST_ROUND_UP_2(given.rows);
  const size_t row_bytes = is_rgb ? given.row_bytes : GST_ROUND_UP_2(given.row_bytes);
  const std::vector<int64_t> shape =
      is_rgb ? std::vector<int64_t>{info.height, info.width, 3}
             : std::vector<int64_t>{static_cast<int64_t>(rows * 3 / 2), static_cast<int64_t>(row_bytes)};
  const bool is_tight = rows == given.rows && row_bytes == given.row_bytes && stride(0) == row_bytes &&
                        (is_rgb || (stride(1) == row_bytes && data(1) == data(0) + rows * row_bytes));
  if (is_tight && may_keep) {
    const dflow_foreign memory = {
        data(0), is_ours, [](void* held) { Unmap()(static_cast<GstVideoFrame*>(held)); }, frame.get()};
    dflow_msg* msg = detail::api->wrap_tensor(nullptr, DFLOW_UINT8, static_cast<int32_t>(shape.size()),
                                              shape.data(), &memory);
    if (msg == nullptr) throw Error(DFLOW_E_MEMORY, "there is no memory for a frame");
    frame.release();
    return FlowMsg::Adopt(msg);
  }
  FlowMsg msg = context.AllocTensorMsg(shape, DataType::kUint8);
  uint8_t* target = msg.GetTensor().GetMutableData<uint8_t>();
  CopyPlane(data(0), given, target, {rows, row_bytes, row_bytes}, 1);
  if (!is_rgb)
    CopyPlane(data(1), {rows / 2, row_bytes, stride(1)}, target + rows * row_bytes,
              {rows / 2, row_bytes, row_bytes}, 2);
  return msg;
}

}  // namespace dflow::video

#endif  // DFLOW_VIDEO_FRAMES_H_
