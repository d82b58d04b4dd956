#pragma once

#include "descriptor.h"

namespace veer {

class Program : public Pinnable {
  public:
    static constexpr const char *NAME = "BpfProgram";

    static Napi::Value wrap(Napi::Env env, Descriptor descriptor);
    using Pinnable::Pinnable;

    Napi::Value info(Call call) const;
    Napi::Value testRun(Call call) const;
};

} // namespace veer
