#include "errors.h"

#include <bpf/libbpf.h>
#include <uv.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace veer {

// A verifier log can run to many megabytes, and gives its verdict last.
constexpr size_t LOG_TAIL_BYTES = 65536;

static thread_local std::string libbpfLog;

__attribute__((format(printf, 2, 0))) static int keepWarning(libbpf_print_level level, const char *format,
                                                             va_list arguments) {
    char *text = nullptr;
    if (level != LIBBPF_WARN || vasprintf(&text, format, arguments) < 0)
        return 0;
    const size_t length = strlen(text);
    libbpfLog += text + (length > LOG_TAIL_BYTES ? length - LOG_TAIL_BYTES : 0);
    free(text);
    if (libbpfLog.size() > LOG_TAIL_BYTES)
        libbpfLog.erase(0, libbpfLog.size() - LOG_TAIL_BYTES);
    return 0;
}

void captureLibbpfLog() {
    libbpf_set_print(keepWarning);
}

std::string takeLibbpfLog() {
    return std::exchange(libbpfLog, {});
}

static std::string errnoName(int errnum) {
    if (errnum == KERNEL_ENOTSUPP)
        return "ENOTSUPP";
    if (errnum >= __LIBBPF_ERRNO__START)
        return "ELIBBPF";
#ifdef __GLIBC__
    // libuv lacks some that BPF uses, such as ENOLINK.
    if (const char *name = strerrorname_np(errnum))
        return name;
#endif
    std::array<char, 64> name{};
    return uv_err_name_r(-errnum, name.data(), name.size());
}

Napi::Error nativeError(Napi::Env env, int errnum, std::string_view action, const std::string &log) {
    std::array<char, 128> reason{};
    libbpf_strerror(errnum == KERNEL_ENOTSUPP ? EOPNOTSUPP : errnum, reason.data(), reason.size());
    const std::string code = errnoName(errnum);
    auto error =
        Napi::Error::New(env, "cannot " + std::string(action) + ": " + reason.data() + " (" + code + ")");
    error.Set("code", code);
    error.Set("errno", Napi::Number::New(env, errnum));
    error.Set("log", log);
    return error;
}

int check(Napi::Env env, int result, std::string_view action) {
    if (result < 0)
        throw nativeError(env, -result, action);
    libbpfLog.clear();
    return result;
}

bool checkUnless(Napi::Env env, int result, int expected, std::string_view action) {
    check(env, result == -expected ? 0 : result, action);
    return result >= 0;
}

} // namespace veer
