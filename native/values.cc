#include "values.h"

#include <algorithm>
#include <cmath>

namespace veer {

static void requireType(bool matches, Napi::Value value, const char *name, const char *type) {
    if (!matches)
        throw Napi::TypeError::New(value.Env(), std::string(name) + " must be " + type);
}

uint32_t toUint32(Napi::Value value, const char *name, uint32_t min, uint32_t max) {
    requireType(value.IsNumber(), value, name, "a number");
    const double number = value.As<Napi::Number>().DoubleValue();
    if (std::trunc(number) != number || number < min || number > max) {
        throw Napi::RangeError::New(value.Env(), std::string(name) + " must be an integer from " +
                                                     std::to_string(min) + " to " + std::to_string(max));
    }
    return static_cast<uint32_t>(number);
}

int toInt(Napi::Value value, const char *name) {
    return static_cast<int>(toUint32(value, name, 0, INT_MAX));
}

bool toBool(Napi::Value value, const char *name) {
    requireType(value.IsBoolean(), value, name, "a boolean");
    return value.As<Napi::Boolean>();
}

std::string toString(Napi::Value value, const char *name) {
    requireType(value.IsString(), value, name, "a string");
    std::string text = value.As<Napi::String>();
    // C would stop at a NUL, and act on another path than the one given.
    requireType(text.find('\0') == std::string::npos, value, name, "free of NUL characters");
    return text;
}

Napi::Object toObject(Napi::Value value, const char *name) {
    requireType(value.IsObject(), value, name, "an object");
    return value.As<Napi::Object>();
}

Napi::Function toFunction(Napi::Value value, const char *name) {
    requireType(value.IsFunction(), value, name, "a function");
    return value.As<Napi::Function>();
}

Bytes toBytes(Napi::Value value, const char *name) {
    requireType(value.IsTypedArray() && value.As<Napi::TypedArray>().TypedArrayType() == napi_uint8_array,
                value, name, "a Buffer");
    auto array = value.As<Napi::Uint8Array>();
    return {array.Data(), array.ByteLength()};
}

uint8_t *toExactBytes(Napi::Value value, const char *name, size_t size) {
    const Bytes bytes = toBytes(value, name);
    if (bytes.size != size) {
        throw Napi::RangeError::New(value.Env(), std::string(name) + " must be " + std::to_string(size) +
                                                     " bytes, not " + std::to_string(bytes.size));
    }
    return bytes.data;
}

bool toChoice(Napi::Value value, const char *name, const char *first, const char *second) {
    const std::string text = toString(value, name);
    if (text != first && text != second)
        throw Napi::RangeError::New(value.Env(), std::string(name) + " must be " + first + " or " + second);
    return text == first;
}

bool toOption(Napi::Value options, const char *name) {
    if (options.IsUndefined())
        return false;
    const Napi::Value value = toObject(options, "options").Get(name);
    return !value.IsUndefined() && toBool(value, name);
}

Napi::Buffer<uint8_t> newZeroedBuffer(Napi::Env env, size_t size) {
    auto buffer = Napi::Buffer<uint8_t>::New(env, size);
    std::fill_n(buffer.Data(), size, 0);
    return buffer;
}

Napi::Buffer<uint8_t> newBuffer(Napi::Env env, const uint8_t *data, size_t size) {
    auto buffer = Napi::Buffer<uint8_t>::New(env, size);
    std::copy_n(data, size, buffer.Data());
    return buffer;
}

Napi::Array newNumberArray(Napi::Env env, const std::vector<uint32_t> &numbers) {
    auto array = Napi::Array::New(env);
    for (const uint32_t number : numbers)
        array.Set(array.Length(), number);
    return array;
}

} // namespace veer
