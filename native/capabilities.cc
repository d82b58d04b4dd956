// Takes CAP_SYS_ADMIN from a thread. A thread can change only its own capabilities, so a signal handler
// does it in that thread.
#include "errors.h"
#include "exports.h"
#include "values.h"

#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <mutex>

namespace veer {

// Some of Node.js's threads block every signal that they can. The C library keeps this one for itself (glibc
// calls it SIGSETXID), and leaves it out of every mask.
constexpr int UNBLOCKABLE_SIGNAL = 33;
constexpr size_t KERNEL_SIGSET_BYTES = 8;

using SignalHandler = void (*)(int, siginfo_t *, void *);

// The kernel's struct sigaction. What follows the handler depends on the architecture.
struct KernelSignalAction {
    SignalHandler handler;
    std::array<unsigned long, 4> rest;
};

static KernelSignalAction libcAction;

// A signal handler cannot report a failure; the caller reads the outcome from /proc.
static void dropOwnSysAdmin() {
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
    // Without this, any program that root runs gets the whole bounding set back.
    if (syscall(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) < 0 ||
        syscall(SYS_capget, &header, sets.data()) < 0)
        return;
    // The kernel keeps the ambient set within the permitted one.
    auto &word = sets[CAP_TO_INDEX(CAP_SYS_ADMIN)];
    for (__u32 *set : {&word.effective, &word.permitted, &word.inheritable})
        *set &= ~CAP_TO_MASK(CAP_SYS_ADMIN);
    syscall(SYS_capset, &header, sets.data());
}

static void onUnblockableSignal(int number, siginfo_t *info, void *context) {
    const int savedErrno = errno;
    // The C library sends its own with tgkill, which has another code.
    if (info->si_code == SI_QUEUE)
        dropOwnSysAdmin();
    else if (reinterpret_cast<uintptr_t>(libcAction.handler) > reinterpret_cast<uintptr_t>(SIG_IGN))
        libcAction.handler(number, info, context);
    errno = savedErrno;
}

// sigaction() refuses the signal, and the system call needs a return trampoline that only the C library has.
// So the library prepares the action for another signal, and it is copied from there.
static void installSignalHandler(Napi::Env env) {
    const auto exchange = [env](int number, const KernelSignalAction *next, KernelSignalAction *previous) {
        check(env, orErrno(syscall(SYS_rt_sigaction, number, next, previous, KERNEL_SIGSET_BYTES)),
              "set a signal's action");
    };
    struct sigaction wanted {};
    wanted.sa_sigaction = onUnblockableSignal;
    wanted.sa_flags = SA_SIGINFO | SA_RESTART;
    KernelSignalAction borrowed{};
    KernelSignalAction prepared{};
    exchange(SIGRTMAX, nullptr, &borrowed);
    check(env, orErrno(sigaction(SIGRTMAX, &wanted, nullptr)), "set a signal's action");
    exchange(SIGRTMAX, &borrowed, &prepared);
    exchange(UNBLOCKABLE_SIGNAL, &prepared, &libcAction);
}

static void askToDropSysAdmin(Call call) {
    const int thread = toInt(call[0], "thread");
    static std::once_flag installed;
    std::call_once(installed, installSignalHandler, call.Env());
    siginfo_t info{};
    info.si_code = SI_QUEUE;
    const int result = orErrno(syscall(SYS_rt_tgsigqueueinfo, getpid(), thread, UNBLOCKABLE_SIGNAL, &info));
    checkUnless(call.Env(), result, ESRCH, "signal a thread");
}

void exportCapabilities(Napi::Object exports) {
    exportFunction<askToDropSysAdmin>(exports, "askToDropSysAdmin");
}

} // namespace veer
