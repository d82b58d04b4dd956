#include "reader.h"

namespace veer {

// A flood must leave the loop time for other work. What remains wakes the reader again.
constexpr int READS_PER_TURN = 256;

Reader::Reader(Napi::Env env, Descriptor descriptor, const char *name)
    : descriptor(std::move(descriptor)), context(env, name) {
    uv_loop_t *loop = nullptr;
    NAPI_THROW_IF_FAILED_VOID(env, napi_get_uv_event_loop(env, &loop));
    auto created = std::make_unique<uv_poll_t>();
    check(env, uv_poll_init(loop, created.get(), fd()), "poll a file descriptor");
    poll = created.release();
    poll->data = this;
    start();
}

Reader::~Reader() {
    uv_close(reinterpret_cast<uv_handle_t *>(poll),
             [](uv_handle_t *closed) { delete reinterpret_cast<uv_poll_t *>(closed); });
}

void Reader::start() {
    uv_poll_start(poll, UV_READABLE, onReadable);
}

void Reader::stop() {
    uv_poll_stop(poll);
}

void Reader::deliver(const Napi::FunctionReference &callback,
                     std::initializer_list<napi_value> arguments) const {
    callback.MakeCallback(callback.Env().Global(), arguments, context);
}

void Reader::onReadable(uv_poll_t *poll, int status, int /*events*/) {
    // libuv stops polling at POLLERR, which is how netlink announces an overflow. The next read clears it.
    if (status < 0)
        uv_poll_start(poll, UV_READABLE, onReadable);

    // Weak between reads, so that nothing is delivered after a callback has closed the handle.
    const std::weak_ptr<Reader> reader = static_cast<Reader *>(poll->data)->weak_from_this();
    for (int reads = 0; reads < READS_PER_TURN; reads++) {
        const std::shared_ptr<Reader> self = reader.lock();
        if (!self)
            return;
        const Napi::Env env = self->context.Env();
        const Napi::HandleScope scope(env);
        try {
            if (!self->readOne(env))
                return;
        } catch (const Napi::Error &error) {
            // No JavaScript is on the stack to catch it, so it becomes an uncaughtException.
            napi_fatal_exception(env, error.Value());
            return;
        }
    }
}

} // namespace veer
