#include "descriptor.h"

#include <fcntl.h>

#include <array>

namespace veer {

Descriptor Descriptor::duplicate(Napi::Env env, int fd) {
    return Descriptor(check(env, orErrno(fcntl(fd, F_DUPFD_CLOEXEC, 3)), "duplicate a file descriptor"));
}

Descriptor Pinnable::openPinned(Call call, const std::string &kind) {
    const Napi::Env env = call.Env();
    const std::string path = toString(call[0], "path");
    Descriptor pinned(check(env, bpf_obj_get(path.c_str()), "open the pin " + path));

    // The kernel describes any kind without saying which, and a program read as a map would give false sizes.
    // Only the name of the inode tells: anon_inode:bpf-map, bpf-prog, and bpf-link or bpf_link.
    const std::string self = "/proc/self/fd/" + std::to_string(pinned.get());
    std::array<char, 64> inode{};
    check(env, orErrno(readlink(self.c_str(), inode.data(), inode.size() - 1)), "read " + self);
    if (inode.data() != "anon_inode:bpf-" + kind && inode.data() != "anon_inode:bpf_" + kind)
        throw nativeError(env, EINVAL, "open " + path + " as a " + kind);
    return pinned;
}

void Pinnable::pin(Call call) const {
    const std::string path = toString(call[0], "path");
    check(call.Env(), bpf_obj_pin(fd(), path.c_str()), "pin at " + path);
}

} // namespace veer
