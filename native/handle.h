// The JavaScript side of a C++ resource, and the one place that decides its lifetime.
#pragma once

#include "values.h"
#include "errors.h"

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

namespace veer {

// The JavaScript constructors by class name. Each JavaScript thread has its own.
using Constructors = std::map<std::string, Napi::FunctionReference>;

// A handle holds itself until close(), because a link or a program array that the garbage collector closed
// would change what the kernel does. Calls share ownership, so a close() from a callback frees nothing in
// use.
template <class Resource> class Handle : public Napi::ObjectWrap<Handle<Resource>> {
    using Base = Napi::ObjectWrap<Handle>;
    using Shared = std::shared_ptr<Resource>;

  public:
    using Property = typename Base::PropertyDescriptor;

    template <auto Member> static Property method(const char *name) {
        return Base::template InstanceMethod<&Handle::invoke<Member>>(name);
    }

    template <auto Member> static Property getter(const char *name) {
        return Base::template InstanceAccessor<&Handle::invoke<Member>>(name);
    }

    static void define(Napi::Env env, std::vector<Property> properties) {
        properties.push_back(Base::template InstanceMethod<&Handle::close>("close"));
        (*env.GetInstanceData<Constructors>())[Resource::NAME] =
            Napi::Persistent(Base::DefineClass(env, Resource::NAME, properties));
    }

    static Napi::Value wrap(Napi::Env env, Shared resource) {
        const auto &constructor = env.GetInstanceData<Constructors>()->at(Resource::NAME);
        return constructor.New({Napi::External<Shared>::New(env, &resource)});
    }

    static Shared unwrap(Napi::Value value, const char *name) {
        if (!value.IsObject() || !value.As<Napi::Object>().CheckTypeTag(typeTag()))
            throw Napi::TypeError::New(value.Env(), std::string(name) + " must be a " + Resource::NAME);
        return Base::Unwrap(value.As<Napi::Object>())->share();
    }

    explicit Handle(Call call) : Base(call) {
        if (!call[0].IsExternal())
            throw Napi::TypeError::New(call.Env(),
                                       std::string(Resource::NAME) + " has no public constructor");
        resource = std::move(*call[0].As<Napi::External<Shared>>().Data());
        call.This().As<Napi::Object>().TypeTag(typeTag());
        this->Ref();
    }

  private:
    static const napi_type_tag *typeTag() {
        static const napi_type_tag tag{0x76656572'68616e64, reinterpret_cast<uintptr_t>(&Resource::NAME)};
        return &tag;
    }

    Shared share() const {
        if (!resource)
            throw nativeError(this->Env(), EBADF, std::string("use a closed ") + Resource::NAME);
        return resource;
    }

    template <auto Member> Napi::Value invoke(Call call) {
        const Shared self = share();
        if constexpr (std::is_void_v<std::invoke_result_t<decltype(Member), Resource &, Call>>) {
            std::invoke(Member, *self, call);
            return call.Env().Undefined();
        } else {
            return std::invoke(Member, *self, call);
        }
    }

    void close(Call /*call*/) {
        if (std::exchange(resource, nullptr))
            this->Unref();
    }

    Shared resource;
};

} // namespace veer
