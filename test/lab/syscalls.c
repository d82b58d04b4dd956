// The system calls that Node.js lacks and the lab needs to hold sockets of many namespaces in one process.
#define _GNU_SOURCE
#include <errno.h>
#include <node_api.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#define MAX_ARGUMENTS 4

struct call {
    napi_env env;
    napi_value arguments[MAX_ARGUMENTS];
};

static struct call begin(napi_env env, napi_callback_info info) {
    struct call call = {.env = env};
    size_t count = MAX_ARGUMENTS;

    napi_get_cb_info(env, info, &count, call.arguments, NULL, NULL);
    return call;
}

// A wrong type yields a value that the kernel refuses, here and in buffer().
static int integer(const struct call *call, int index) {
    int32_t value = -1;

    napi_get_value_int32(call->env, call->arguments[index], &value);
    return value;
}

struct bytes {
    void *data;
    size_t size;
};

static struct bytes buffer(const struct call *call, int index) {
    struct bytes bytes = {0};

    napi_get_buffer_info(call->env, call->arguments[index], &bytes.data, &bytes.size);
    return bytes;
}

// Returns the result, or the negated errno.
static napi_value finish(const struct call *call, long result) {
    napi_value value = NULL;

    napi_create_int32(call->env, result < 0 ? -errno : (int)result, &value);
    return value;
}

static napi_value call_setns(napi_env env, napi_callback_info info) {
    struct call call = begin(env, info);

    return finish(&call, setns(integer(&call, 0), CLONE_NEWNET));
}

static napi_value call_socket(napi_env env, napi_callback_info info) {
    struct call call = begin(env, info);
    int type = integer(&call, 1) | SOCK_CLOEXEC | SOCK_NONBLOCK;

    return finish(&call, socket(integer(&call, 0), type, integer(&call, 2)));
}

static napi_value call_setsockopt(napi_env env, napi_callback_info info) {
    struct call call = begin(env, info);
    struct bytes value = buffer(&call, 3);

    return finish(
        &call, setsockopt(integer(&call, 0), integer(&call, 1), integer(&call, 2), value.data, value.size));
}

static napi_value call_bind(napi_env env, napi_callback_info info) {
    struct call call = begin(env, info);
    struct bytes address = buffer(&call, 1);

    return finish(&call, bind(integer(&call, 0), (struct sockaddr *)address.data, address.size));
}

static napi_value call_sendto(napi_env env, napi_callback_info info) {
    struct call call = begin(env, info);
    struct bytes message = buffer(&call, 1);
    struct bytes address = buffer(&call, 2);

    return finish(&call, sendto(integer(&call, 0), message.data, message.size, 0,
                                (struct sockaddr *)address.data, address.size));
}

static napi_value call_ioctl(napi_env env, napi_callback_info info) {
    struct call call = begin(env, info);

    return finish(&call, ioctl(integer(&call, 0), integer(&call, 1), buffer(&call, 2).data));
}

NAPI_MODULE_INIT() {
    const napi_property_descriptor calls[] = {
        {.utf8name = "setns", .method = call_setns},           {.utf8name = "socket", .method = call_socket},
        {.utf8name = "setsockopt", .method = call_setsockopt}, {.utf8name = "bind", .method = call_bind},
        {.utf8name = "sendto", .method = call_sendto},         {.utf8name = "ioctl", .method = call_ioctl},
    };

    napi_define_properties(env, exports, sizeof(calls) / sizeof(*calls), calls);
    return exports;
}
