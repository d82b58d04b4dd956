// A BPF ELF file, from opening to loading.
#include "exports.h"
#include "handle.h"
#include "map.h"
#include "program.h"

#include <bpf/libbpf.h>

namespace veer {

class ElfObject : public std::enable_shared_from_this<ElfObject> {
  public:
    static constexpr const char *NAME = "BpfObject";

    ElfObject(Napi::Env env, std::string file) : path(std::move(file)) {
        object.reset(bpf_object__open_file(path.c_str(), nullptr));
        const int result = object ? 0 : -errno;
        check(env, result, "open " + path);
        // Noted now, because libbpf renames a map after the one that it reuses.
        bpf_map *map = nullptr;
        bpf_object__for_each_map(map, object.get()) {
            // libbpf puts the file's name in front of a data section's.
            const char *name = bpf_map__name(map);
            const char *section = bpf_map__is_internal(map) ? strchr(name, '.') : nullptr;
            mapsByName[section != nullptr ? section : name] = map;
        }
    }

    Napi::Value maps(Call call) const {
        requireIdle(call);
        auto result = Napi::Array::New(call.Env());
        for (const auto &[name, map] : mapsByName) {
            auto definition = zeroed<bpf_map_info>();
            definition.type = bpf_map__type(map);
            definition.key_size = bpf_map__key_size(map);
            definition.value_size = bpf_map__value_size(map);
            definition.max_entries = bpf_map__max_entries(map);
            definition.map_flags = bpf_map__map_flags(map);
            result.Set(result.Length(), Map::describe(call.Env(), name, definition));
        }
        return result;
    }

    Napi::Value programs(Call call) const {
        requireIdle(call);
        auto result = Napi::Array::New(call.Env());
        bpf_program *program = nullptr;
        bpf_object__for_each_program(program, object.get()) {
            auto entry = Napi::Object::New(call.Env());
            entry.Set("name", bpf_program__name(program));
            entry.Set("type", orUnknown(libbpf_bpf_prog_type_str(bpf_program__type(program))));
            result.Set(result.Length(), entry);
        }
        return result;
    }

    void setMaxEntries(Call call) {
        requireState(call, State::OPEN);
        check(call.Env(), bpf_map__set_max_entries(findMap(call[0]), toUint32(call[1], "maxEntries")),
              "resize a map");
    }

    void reuseMap(Call call) {
        requireState(call, State::OPEN);
        const auto existing = Handle<Map>::unwrap(call[1], "existing");
        check(call.Env(), bpf_map__reuse_fd(findMap(call[0]), existing->fd()), "reuse a map");
    }

    void shapeInnerMaps(Call call) {
        requireState(call, State::OPEN);
        const auto model = Handle<Map>::unwrap(call[1], "model");
        check(call.Env(), bpf_map__set_inner_map_fd(findMap(call[0]), model->fd()), "shape a map of maps");
    }

    void setInitialValue(Call call) {
        requireState(call, State::OPEN);
        bpf_map *map = findMap(call[0]);
        const size_t size = bpf_map__value_size(map);
        check(call.Env(), bpf_map__set_initial_value(map, toExactBytes(call[1], "value", size), size),
              "set a map's initial value");
    }

    void setAutoload(Call call) {
        requireState(call, State::OPEN);
        check(call.Env(), bpf_program__set_autoload(findProgram(call[0]), toBool(call[1], "autoload")),
              "set whether a program loads");
    }

    Napi::Value load(Call call) {
        requireState(call, State::OPEN);
        state = State::LOADING;
        auto *loader = new Loader(call.Env(), shared_from_this());
        const Napi::Promise promise = loader->outcome.Promise();
        loader->Queue(); // It deletes itself.
        return promise;
    }

    Napi::Value map(Call call) const {
        requireState(call, State::LOADED);
        const int fd = check(call.Env(), bpf_map__fd(findMap(call[0])), "take a map that was not created");
        return Map::wrap(call.Env(), Descriptor::duplicate(call.Env(), fd));
    }

    Napi::Value program(Call call) const {
        requireState(call, State::LOADED);
        const int fd =
            check(call.Env(), bpf_program__fd(findProgram(call[0])), "take a program that was not loaded");
        return Program::wrap(call.Env(), Descriptor::duplicate(call.Env(), fd));
    }

  private:
    enum class State { OPEN, LOADING, LOADED, FAILED };

    class Loader : public Napi::AsyncWorker {
      public:
        Loader(Napi::Env env, std::shared_ptr<ElfObject> owner)
            : AsyncWorker(env, "veer:load"), outcome(env), owner(std::move(owner)) {}

        Napi::Promise::Deferred outcome;

      private:
        void Execute() override {
            result = bpf_object__load(owner->object.get());
            log = takeLibbpfLog();
        }

        void OnOK() override {
            owner->state = result < 0 ? State::FAILED : State::LOADED;
            if (result < 0)
                outcome.Reject(nativeError(Env(), -result, "load " + owner->path, log).Value());
            else
                outcome.Resolve(Env().Undefined());
            // Whoever awaits the load runs before this worker is deleted, and its close() must take effect at
            // once.
            owner.reset();
        }

        std::shared_ptr<ElfObject> owner;
        int result = 0;
        std::string log;
    };

    void requireIdle(Call call) const {
        if (state == State::LOADING)
            throw nativeError(call.Env(), EBUSY, "use " + path + " while it loads");
    }

    void requireState(Call call, State wanted) const {
        requireIdle(call);
        if (state != wanted) {
            throw nativeError(call.Env(), EINVAL,
                              wanted == State::OPEN ? "change " + path + " after loading it"
                                                    : "take from " + path + ", which is not loaded");
        }
    }

    bpf_map *findMap(Napi::Value value) const {
        const std::string name = toString(value, "map");
        const auto found = mapsByName.find(name);
        if (found == mapsByName.end())
            throw nativeError(value.Env(), ENOENT, "find map " + name + " in " + path);
        return found->second;
    }

    bpf_program *findProgram(Napi::Value value) const {
        const std::string name = toString(value, "program");
        bpf_program *found = bpf_object__find_program_by_name(object.get(), name.c_str());
        if (found == nullptr)
            throw nativeError(value.Env(), ENOENT, "find program " + name + " in " + path);
        return found;
    }

    std::string path;
    std::unique_ptr<bpf_object, decltype(&bpf_object__close)> object{nullptr, bpf_object__close};
    std::map<std::string, bpf_map *> mapsByName;
    State state = State::OPEN;
};

static Napi::Value openObject(Call call) {
    return Handle<ElfObject>::wrap(call.Env(),
                                   std::make_shared<ElfObject>(call.Env(), toString(call[0], "path")));
}

void exportObjects(Napi::Env env, Napi::Object exports) {
    using Class = Handle<ElfObject>;
    Class::define(env, {
                           Class::method<&ElfObject::maps>("maps"),
                           Class::method<&ElfObject::programs>("programs"),
                           Class::method<&ElfObject::setMaxEntries>("setMaxEntries"),
                           Class::method<&ElfObject::reuseMap>("reuseMap"),
                           Class::method<&ElfObject::shapeInnerMaps>("shapeInnerMaps"),
                           Class::method<&ElfObject::setInitialValue>("setInitialValue"),
                           Class::method<&ElfObject::setAutoload>("setAutoload"),
                           Class::method<&ElfObject::load>("load"),
                           Class::method<&ElfObject::map>("map"),
                           Class::method<&ElfObject::program>("program"),
                       });
    exportFunction<openObject>(exports, "openObject");
}

} // namespace veer
