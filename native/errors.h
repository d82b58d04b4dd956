// Turns a negative errno, as libbpf returns it, into a NativeError.
#pragma once

#include <napi.h>

#include <cerrno>
#include <string>
#include <string_view>

namespace veer {

// The kernel's own "not supported". It reaches user space, but no header there defines it.
constexpr int KERNEL_ENOTSUPP = 524;

// From here on libbpf's warnings are kept for errors to carry, and standard error stays clean.
void captureLibbpfLog();

// What libbpf has printed on this thread since the last call.
std::string takeLibbpfLog();

Napi::Error nativeError(Napi::Env env, int errnum, std::string_view action,
                        const std::string &log = takeLibbpfLog());

// Returns a result that is not negative, and throws for one that is.
int check(Napi::Env env, int result, std::string_view action);

// The same, except that -expected is no failure: it returns false.
bool checkUnless(Napi::Env env, int result, int expected, std::string_view action);

// Gives a libc call's result the form of libbpf's.
inline int orErrno(long result) {
    return result < 0 ? -errno : static_cast<int>(result);
}

} // namespace veer
