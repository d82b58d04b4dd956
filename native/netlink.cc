// A netlink socket that moves datagrams. What they say is parsed in TypeScript.
#include "exports.h"
#include "handle.h"
#include "reader.h"

#include <linux/netlink.h>
#include <poll.h>
#include <sys/socket.h>

namespace veer {

constexpr size_t LARGEST_DUMP_BYTES = 32768;

class NetlinkSocket : public Reader {
  public:
    static constexpr const char *NAME = "NetlinkSocket";

    NetlinkSocket(Napi::Env env, Napi::Object options)
        : Reader(env, openSocket(env, options), "veer:netlink"), onData(callback(options, "onData")),
          onOverflow(callback(options, "onOverflow")), onError(callback(options, "onError")),
          peeked(toOption(options, "largeDumps") ? LARGEST_DUMP_BYTES : 0) {}

    void send(Call call) const {
        const Bytes datagram = toBytes(call[0], "datagram");
        check(call.Env(), orErrno(::send(fd(), datagram.data, datagram.size, 0)), "send to netlink");
    }

    void pause(Call /*call*/) {
        isPaused = true;
        stop();
    }

    void resume(Call /*call*/) {
        isPaused = false;
        start();
    }

    // This polls, because MSG_PEEK would consume the ENOBUFS that tells the reader of an overflow.
    Napi::Value isReadable(Call call) const {
        pollfd request{fd(), POLLIN, 0};
        return Napi::Boolean::New(call.Env(), ::poll(&request, 1, 0) != 0);
    }

  private:
    static Napi::FunctionReference callback(Napi::Object options, const char *name) {
        return Napi::Persistent(toFunction(options.Get(name), name));
    }

    static Descriptor openSocket(Napi::Env env, Napi::Object options) {
        const int protocol = toInt(options.Get("protocol"), "protocol");
        const int fd = orErrno(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, protocol));
        Descriptor descriptor(check(env, fd, "open a netlink socket"));
        const auto setOption = [fd](int level, int option, int value) {
            return orErrno(setsockopt(fd, level, option, &value, sizeof value));
        };

        // Connected to the kernel, the socket gets an address and takes no other process's unicasts.
        auto kernel = zeroed<sockaddr_nl>();
        kernel.nl_family = AF_NETLINK;
        check(env, orErrno(connect(fd, reinterpret_cast<sockaddr *>(&kernel), sizeof kernel)),
              "connect to netlink");

        if (const Napi::Value size = options.Get("receiveBufferBytes"); !size.IsUndefined()) {
            // Only CAP_NET_ADMIN may go past net.core.rmem_max.
            const int bytes = toInt(size, "receiveBufferBytes");
            if (setOption(SOL_SOCKET, SO_RCVBUFFORCE, bytes) < 0)
                check(env, setOption(SOL_SOCKET, SO_RCVBUF, bytes), "size a netlink socket's buffer");
        }
        if (const Napi::Value groups = options.Get("groups"); !groups.IsUndefined()) {
            if (!groups.IsArray())
                throw Napi::TypeError::New(env, "groups must be an array");
            const auto list = groups.As<Napi::Array>();
            for (uint32_t index = 0; index < list.Length(); index++) {
                const int group = toInt(list.Get(index), "group");
                check(env, setOption(SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, group),
                      "join netlink group " + std::to_string(group));
            }
        }
        return descriptor;
    }

    bool readOne(Napi::Env env) override {
        if (isPaused)
            return false;
        int size = orErrno(recv(fd(), peeked.data(), peeked.size(), MSG_PEEK | MSG_TRUNC));
        if (size >= 0) {
            auto datagram = Napi::Buffer<uint8_t>::New(env, size);
            size = orErrno(recv(fd(), datagram.Data(), datagram.Length(), 0));
            if (size >= 0) {
                deliver(onData, {datagram});
                return true;
            }
        }
        if (size == -ENOBUFS) {
            deliver(onOverflow, {});
            return true;
        }
        if (size != -EAGAIN && size != -EINTR) {
            stop();
            deliver(onError, {nativeError(env, -size, "read from netlink").Value()});
        }
        return false;
    }

    Napi::FunctionReference onData;
    Napi::FunctionReference onOverflow;
    Napi::FunctionReference onError;
    // The kernel makes the datagrams of a dump as large as the largest buffer that it has been offered.
    std::vector<uint8_t> peeked;
    bool isPaused = false;
};

static Napi::Value openNetlink(Call call) {
    return Handle<NetlinkSocket>::wrap(
        call.Env(), std::make_shared<NetlinkSocket>(call.Env(), toObject(call[0], "options")));
}

void exportNetlink(Napi::Env env, Napi::Object exports) {
    using Class = Handle<NetlinkSocket>;
    Class::define(env,
                  {Class::method<&NetlinkSocket::send>("send"), Class::method<&NetlinkSocket::pause>("pause"),
                   Class::method<&NetlinkSocket::resume>("resume"),
                   Class::method<&NetlinkSocket::isReadable>("isReadable")});
    exportFunction<openNetlink>(exports, "openNetlink");
}

} // namespace veer
