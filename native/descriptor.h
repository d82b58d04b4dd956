// File descriptors, and what maps, programs and links have in common.
#pragma once

#include "values.h"
#include "errors.h"

#include <bpf/bpf.h>
#include <unistd.h>

#include <cstring>
#include <utility>

namespace veer {

class Descriptor {
  public:
    explicit Descriptor(int fd) : fd(fd) {}
    Descriptor(Descriptor &&other) noexcept : fd(other.release()) {}
    Descriptor(const Descriptor &) = delete;
    Descriptor &operator=(const Descriptor &) = delete;
    Descriptor &operator=(Descriptor &&) = delete;
    ~Descriptor() {
        if (fd >= 0)
            ::close(fd);
    }

    static Descriptor duplicate(Napi::Env env, int fd);

    int get() const { return fd; }
    int release() { return std::exchange(fd, -1); }

  private:
    int fd;
};

class Pinnable {
  public:
    explicit Pinnable(Descriptor descriptor) : descriptor(std::move(descriptor)) {}

    // `kind` is map, prog or link.
    static Descriptor openPinned(Call call, const std::string &kind);

    int fd() const { return descriptor.get(); }
    Napi::Value fdValue(Call call) const { return Napi::Number::New(call.Env(), fd()); }
    void pin(Call call) const;

  protected:
    template <class Info> Info readInfo(Napi::Env env, Info info) const {
        uint32_t size = sizeof info;
        check(env, bpf_obj_get_info_by_fd(fd(), &info, &size), "describe a BPF object");
        return info;
    }

  private:
    Descriptor descriptor;
};

// The kernel refuses its structs unless every byte that it does not know is zero, padding included.
template <class Struct> Struct zeroed() {
    Struct value{};
    memset(&value, 0, sizeof value);
    return value;
}

// libbpf's options structs begin with their own size.
template <class Options> Options libbpfOptions() {
    auto options = zeroed<Options>();
    options.sz = sizeof options;
    return options;
}

} // namespace veer
