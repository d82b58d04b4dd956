// System calls that Node.js does not offer.
#include "descriptor.h"
#include "exports.h"

#include <bpf/libbpf.h>
#include <linux/filter.h>
#include <malloc.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <ctime>
#include <memory>

namespace veer {

static Descriptor openUnixSocket(Napi::Env env) {
    const int fd = orErrno(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    return Descriptor(check(env, fd, "open a socket"));
}

// `use` is bind or connect.
static Descriptor openAbstract(Call call, int (*use)(int, const sockaddr *, socklen_t), const char *verb) {
    const std::string name = toString(call[0], "name");
    auto address = zeroed<sockaddr_un>();
    if (name.empty() || name.size() >= sizeof address.sun_path)
        throw Napi::RangeError::New(call.Env(), "name must be 1 to 107 bytes");
    address.sun_family = AF_UNIX;
    name.copy(address.sun_path + 1, name.size());
    const socklen_t length = offsetof(sockaddr_un, sun_path) + 1 + name.size();

    Descriptor socket = openUnixSocket(call.Env());
    const int result = orErrno(use(socket.get(), reinterpret_cast<sockaddr *>(&address), length));
    check(call.Env(), result, std::string(verb) + " @" + name);
    return socket;
}

static Napi::Value listenAbstract(Call call) {
    Descriptor socket = openAbstract(call, bind, "listen on");
    check(call.Env(), orErrno(listen(socket.get(), SOMAXCONN)), "listen on a socket");
    return Napi::Number::New(call.Env(), socket.release());
}

static Napi::Value connectAbstract(Call call) {
    return Napi::Number::New(call.Env(), openAbstract(call, connect, "connect to").release());
}

template <class Value> static void setOption(Napi::Env env, int fd, int level, int option, Value value) {
    check(env, orErrno(setsockopt(fd, level, option, &value, sizeof value)), "set a socket's option");
}

using Address = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

static Address parseAddress(Napi::Env env, const std::string &host, uint32_t port) {
    auto hints = zeroed<addrinfo>();
    hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
    addrinfo *found = nullptr;
    if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0)
        throw Napi::RangeError::New(env, "address must be an IP address");
    return {found, freeaddrinfo};
}

static Napi::Value connectWithSequence(Call call) {
    const Napi::Env env = call.Env();
    const std::string host = toString(call[0], "address");
    const uint32_t port = toUint32(call[1], "port", 1, UINT16_MAX);
    const uint32_t sequence = toUint32(call[2], "sequence");
    const Address peer = parseAddress(env, host, port);

    const int fd = orErrno(socket(peer->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    Descriptor socket(check(env, fd, "open a socket"));
    // Only repair mode can set the sequence number, which stays when the mode ends.
    setOption(env, fd, IPPROTO_TCP, TCP_REPAIR, 1);
    setOption<int>(env, fd, IPPROTO_TCP, TCP_REPAIR_QUEUE, TCP_SEND_QUEUE);
    setOption(env, fd, IPPROTO_TCP, TCP_QUEUE_SEQ, sequence);
    setOption(env, fd, IPPROTO_TCP, TCP_REPAIR, 0);
    setOption(env, fd, SOL_SOCKET, SO_LINGER, linger{1, 0});
    auto any = zeroed<sockaddr_storage>();
    any.ss_family = peer->ai_family;
    check(env, orErrno(bind(fd, reinterpret_cast<sockaddr *>(&any), peer->ai_addrlen)), "bind a socket");
    checkUnless(env, orErrno(connect(fd, peer->ai_addr, peer->ai_addrlen)), EINPROGRESS,
                "connect to " + host);
    return Napi::Number::New(env, socket.release());
}

template <class Value>
static Value socketOption(Napi::Env env, int fd, int option, const char *action, int level = SOL_SOCKET) {
    Value value{};
    socklen_t size = sizeof value;
    check(env, orErrno(getsockopt(fd, level, option, &value, &size)), action);
    return value;
}

static Descriptor bindUdp(Napi::Env env, const Address &local) {
    const int fd = orErrno(socket(local->ai_family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    Descriptor socket(check(env, fd, "open a socket"));
    check(env, orErrno(bind(fd, local->ai_addr, local->ai_addrlen)), "bind a socket");
    return socket;
}

static Napi::Value openUnfragmented(Call call) {
    const Napi::Env env = call.Env();
    const Address local = parseAddress(env, toString(call[0], "address"), 0);
    Descriptor socket = bindUdp(env, local);
    if (local->ai_family == AF_INET) {
        setOption(env, socket.get(), IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE);
    } else {
        setOption(env, socket.get(), IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_PROBE);
        setOption(env, socket.get(), IPPROTO_IPV6, IPV6_DONTFRAG, 1);
    }
    // Datagrams for dead neighbours wait for seconds in the buffer, and must not hold up the others. In a
    // user namespace this fails, and the usual size stays.
    const int bufferBytes = 4 << 20;
    setsockopt(socket.get(), SOL_SOCKET, SO_SNDBUFFORCE, &bufferBytes, sizeof bufferBytes);
    return Napi::Number::New(env, socket.release());
}

static Napi::Value openFiltered(Call call) {
    const Napi::Env env = call.Env();
    const Address local =
        parseAddress(env, toString(call[0], "address"), toUint32(call[1], "port", 1, UINT16_MAX));
    const uint32_t udpHeaderBytes = 8;
    std::array<sock_filter, 4> program = {{
        {BPF_LD | BPF_H | BPF_ABS, 0, 0, udpHeaderBytes},
        {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, toUint32(call[2], "prefix", 0, UINT16_MAX)},
        {BPF_RET | BPF_K, 0, 0, UINT32_MAX},
        {BPF_RET | BPF_K, 0, 0, 0},
    }};
    Descriptor socket = bindUdp(env, local);
    setOption(env, socket.get(), SOL_SOCKET, SO_ATTACH_FILTER, sock_fprog{program.size(), program.data()});
    return Napi::Number::New(env, socket.release());
}

static Napi::Value routeMtu(Call call) {
    const Napi::Env env = call.Env();
    const Address local = parseAddress(env, toString(call[0], "source"), 0);
    // Connecting a UDP socket only looks the route up, so any port will do.
    const Address peer = parseAddress(env, toString(call[1], "destination"), 9);
    const Descriptor socket = bindUdp(env, local);
    check(env, orErrno(connect(socket.get(), peer->ai_addr, peer->ai_addrlen)), "find a route");
    const bool isV4 = local->ai_family == AF_INET;
    return Napi::Number::New(env, socketOption<int>(env, socket.get(), isV4 ? IP_MTU : IPV6_MTU,
                                                    "read a route's MTU",
                                                    isV4 ? int{IPPROTO_IP} : int{IPPROTO_IPV6}));
}

static Napi::Value peerCredentials(Call call) {
    const auto peer =
        socketOption<ucred>(call.Env(), toInt(call[0], "fd"), SO_PEERCRED, "identify a socket's peer");
    auto result = Napi::Object::New(call.Env());
    result.Set("uid", peer.uid);
    return result;
}

static Napi::Value netnsCookie(Call call) {
    const Descriptor socket = openUnixSocket(call.Env());
    const auto cookie =
        socketOption<uint64_t>(call.Env(), socket.get(), SO_NETNS_COOKIE, "read the namespace's cookie");
    return Napi::BigInt::New(call.Env(), cookie);
}

static Napi::Value tryLock(Call call) {
    const int result = orErrno(flock(toInt(call[0], "fd"), LOCK_EX | LOCK_NB));
    return Napi::Boolean::New(call.Env(), checkUnless(call.Env(), result, EWOULDBLOCK, "lock a file"));
}

static Napi::Value monotonicNs(Call call) {
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return Napi::BigInt::New(call.Env(), int64_t{now.tv_sec} * 1'000'000'000 + now.tv_nsec);
}

static Napi::Value possibleCpus(Call call) {
    return Napi::Number::New(call.Env(),
                             check(call.Env(), libbpf_num_possible_cpus(), "count the possible CPUs"));
}

static void mountBpffs(Call call) {
    const std::string directory = toString(call[0], "directory");
    const int result = mount("bpf", directory.c_str(), "bpf", MS_NOSUID | MS_NODEV | MS_NOEXEC, "mode=700");
    check(call.Env(), orErrno(result), "mount a bpffs on " + directory);
}

static void trimHeap(Call /*call*/) {
    // musl has no such call, and returns free pages by itself.
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void exportSystem(Napi::Object exports) {
    exportFunction<listenAbstract>(exports, "listenAbstract");
    exportFunction<connectAbstract>(exports, "connectAbstract");
    exportFunction<connectWithSequence>(exports, "connectWithSequence");
    exportFunction<openUnfragmented>(exports, "openUnfragmented");
    exportFunction<openFiltered>(exports, "openFiltered");
    exportFunction<routeMtu>(exports, "routeMtu");
    exportFunction<peerCredentials>(exports, "peerCredentials");
    exportFunction<netnsCookie>(exports, "netnsCookie");
    exportFunction<tryLock>(exports, "tryLock");
    exportFunction<monotonicNs>(exports, "monotonicNs");
    exportFunction<possibleCpus>(exports, "possibleCpus");
    exportFunction<mountBpffs>(exports, "mountBpffs");
    exportFunction<trimHeap>(exports, "trimHeap");
}

} // namespace veer
