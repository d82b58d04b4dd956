#include "exports.h"
#include "handle.h"
#include "map.h"
#include "reader.h"

#include <bpf/libbpf.h>

namespace veer {

class RingBuffer : public Reader {
  public:
    static constexpr const char *NAME = "RingBuffer";

    RingBuffer(Napi::Env env, const Map &map, Napi::Function onRecord)
        : Reader(env, Descriptor::duplicate(env, map.fd()), "veer:ring-buffer"),
          onRecord(Napi::Persistent(onRecord)) {
        ring.reset(ring_buffer__new(fd(), keepAndPause, this, nullptr));
        check(env, ring ? 0 : -errno, "consume a ring buffer");
    }

  private:
    // An error makes libbpf return after this record, so JavaScript never runs, or throws, inside its frames.
    static int keepAndPause(void *self, void *data, size_t size) {
        const auto *bytes = static_cast<const uint8_t *>(data);
        static_cast<RingBuffer *>(self)->record.assign(bytes, bytes + size);
        return -EINTR;
    }

    bool readOne(Napi::Env env) override {
        if (ring_buffer__consume(ring.get()) != -EINTR)
            return false;
        deliver(onRecord, {newBuffer(env, record.data(), record.size())});
        return true;
    }

    Napi::FunctionReference onRecord;
    std::unique_ptr<ring_buffer, decltype(&ring_buffer__free)> ring{nullptr, ring_buffer__free};
    std::vector<uint8_t> record;
};

static Napi::Value consumeRingBuffer(Call call) {
    const auto map = Handle<Map>::unwrap(call[0], "map");
    if (map->type() != BPF_MAP_TYPE_RINGBUF)
        throw Napi::TypeError::New(call.Env(), "map must be a ring buffer");
    return Handle<RingBuffer>::wrap(
        call.Env(), std::make_shared<RingBuffer>(call.Env(), *map, toFunction(call[1], "onRecord")));
}

void exportRingBuffers(Napi::Env env, Napi::Object exports) {
    Handle<RingBuffer>::define(env, {});
    exportFunction<consumeRingBuffer>(exports, "consumeRingBuffer");
}

} // namespace veer
