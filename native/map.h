#pragma once

#include "descriptor.h"

namespace veer {

// The kernel trusts the length of every pointer it is given, so each Buffer is checked against the map's own
// sizes.
class Map : public Pinnable {
  public:
    static constexpr const char *NAME = "BpfMap";

    static Napi::Value wrap(Napi::Env env, Descriptor descriptor);
    static Napi::Object describe(Napi::Env env, const std::string &name, const bpf_map_info &definition);
    Map(Napi::Env env, Descriptor descriptor);

    uint32_t type() const { return definition.type; }

    Napi::Value info(Call call) const;
    Napi::Value memlock(Call call) const;
    Napi::Value lookup(Call call) const;
    void update(Call call) const;
    Napi::Value setInnerMap(Call call) const;
    Napi::Value duplicate(Call call) const;
    Napi::Value remove(Call call) const;
    Napi::Value nextKey(Call call) const;
    Napi::Value updateBatch(Call call) const;
    Napi::Value deleteBatch(Call call) const;
    Napi::Value lookupBatch(Call call) const;

  private:
    struct Batch {
        uint8_t *keys;
        uint8_t *values;
        uint32_t count;
    };

    Batch toKeyBatch(Napi::Value keys) const;
    Batch toEntryBatch(Napi::Value keys, Napi::Value values) const;
    int lookupOneByOne(Batch &batch, const uint8_t *cursor, uint8_t *nextCursor) const;
    std::string action(const char *verb) const;

    bpf_map_info definition;
    size_t keyBytes;
    size_t valueBytes;
};

} // namespace veer
