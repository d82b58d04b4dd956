// Conversions from and to JavaScript. A bad value throws a TypeError or a RangeError that names it.
#pragma once

#include <napi.h>

#include <climits>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace veer {

using Call = const Napi::CallbackInfo &;

struct Bytes {
    uint8_t *data = nullptr;
    size_t size = 0;
};

uint32_t toUint32(Napi::Value value, const char *name, uint32_t min = 0, uint32_t max = UINT32_MAX);
int toInt(Napi::Value value, const char *name);
bool toBool(Napi::Value value, const char *name);
std::string toString(Napi::Value value, const char *name);
Napi::Object toObject(Napi::Value value, const char *name);
Napi::Function toFunction(Napi::Value value, const char *name);
Bytes toBytes(Napi::Value value, const char *name);
uint8_t *toExactBytes(Napi::Value value, const char *name, size_t size);

// True for the first spelling, false for the second.
bool toChoice(Napi::Value value, const char *name, const char *first, const char *second);

// A boolean in an options object, where both may be left out.
bool toOption(Napi::Value options, const char *name);

// Finds an enum's value through the libbpf function that spells it.
template <class Enum>
Enum toEnum(Napi::Value value, const char *name, const char *(*spell)(Enum), int count) {
    const std::string text = toString(value, name);
    for (int number = 0; number < count; number++) {
        const char *spelling = spell(static_cast<Enum>(number));
        if (spelling != nullptr && text == spelling)
            return static_cast<Enum>(number);
    }
    throw Napi::RangeError::New(value.Env(), std::string(name) + " \"" + text + "\" is unknown");
}

// libbpf has no spelling for what is newer than itself.
inline const char *orUnknown(const char *spelling) {
    return spelling != nullptr ? spelling : "unknown";
}

Napi::Buffer<uint8_t> newZeroedBuffer(Napi::Env env, size_t size);
Napi::Buffer<uint8_t> newBuffer(Napi::Env env, const uint8_t *data, size_t size);
Napi::Array newNumberArray(Napi::Env env, const std::vector<uint32_t> &numbers);

} // namespace veer
