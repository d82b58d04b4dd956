// Reads a file descriptor on Node.js's event loop.
#pragma once

#include "descriptor.h"

#include <uv.h>

#include <memory>

namespace veer {

class Reader : public std::enable_shared_from_this<Reader> {
  public:
    Reader(Napi::Env env, Descriptor descriptor, const char *name);
    Reader(const Reader &) = delete;
    Reader(Reader &&) = delete;
    Reader &operator=(const Reader &) = delete;
    Reader &operator=(Reader &&) = delete;
    virtual ~Reader();

  protected:
    // Reads one item and delivers it. False when there was none.
    virtual bool readOne(Napi::Env env) = 0;

    void deliver(const Napi::FunctionReference &callback, std::initializer_list<napi_value> arguments) const;
    void start();
    void stop();
    int fd() const { return descriptor.get(); }

  private:
    static void onReadable(uv_poll_t *poll, int status, int events);

    Descriptor descriptor;
    Napi::AsyncContext context;
    // Allocated apart, because libuv needs it for one more turn of the loop after the reader is gone.
    uv_poll_t *poll = nullptr;
};

} // namespace veer
